"""The examples that run published models, on small random weights and on the real ones."""

import json

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from PIL import Image
from torch.nn import functional

from bench import generation
from examples import distilgpt2, resnet18
from examples.published import config_of, file_of
from examples.writer import Writer

pytestmark = pytest.mark.xdist_group("published models")

RECIPE = {
    "input_size": [3, 36, 36],
    "crop_pct": 0.9,
    "interpolation": "bicubic",
    "mean": [0.5, 0.4, 0.3],
    "std": [0.2, 0.25, 0.5],
}


def small_or_published(name):
    return pytest.mark.parametrize("name", [None, pytest.param(name, marks=pytest.mark.published)])


@pytest.fixture(scope="module")
def small_gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    sizes = {"vocab_size": 61, "n_positions": 50, "n_embd": 24, "n_head": 3, "n_layer": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    network = transformers.GPT2LMHeadModel(config)
    for parameter in network.parameters():
        parameter.data += torch.randn_like(parameter) * (0.4 if parameter.ndim > 1 else 0.1)
    network.save_pretrained(folder)
    words = {chr(65 + number): number for number in range(61)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="B"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@small_or_published(distilgpt2.MODEL)
def test_greedy_tokens_are_those_of_transformers(small_gpt2, name):
    model, random = name or small_gpt2, np.random.default_rng(0)
    reference = transformers.GPT2LMHeadModel.from_pretrained(model)
    writer = Writer(distilgpt2.GPT2(model), 50)
    seen = set()
    # Each finds the cache as the one before left it. They fill blocks partly, wholly or not at all.
    for length in (40, 1, 33, 5):
        prompt = random.integers(1, 61, length).tolist()
        expected = generation.greedy_tokens(reference, prompt, 50 - length)
        assert list(writer.continuation(prompt)) == expected
        seen.update(expected)
    assert len(seen) > 5


def test_distilgpt2_samples_by_its_seed(small_gpt2, capsys):
    first, again, other = (distilgpt2.main("C D", 20, 2.0, seed, small_gpt2) for seed in (1, 1, 2))
    assert first == again != other
    assert capsys.readouterr().out.startswith(" ".join(chr(65 + n) for n in (2, 3, *first)) + "\n")


def test_the_race_checks_tokens(small_gpt2, capsys, monkeypatch):
    arguments = ["--model", small_gpt2, "--prompts", "3", "--tokens", "9", "--rounds", "1"]
    generation.main(arguments)
    assert "9 equal tokens" in capsys.readouterr().out
    monkeypatch.setattr(generation, "greedy_tokens", lambda *_: [0] * 9)
    with pytest.raises(SystemExit):
        generation.main(arguments)


def test_what_the_examples_cannot_run_is_named(small_gpt2, small_resnet, tmp_path):
    with pytest.raises(SystemExit, match="are 51; the limit is 50"):
        distilgpt2.main("C", 50, model=small_gpt2)
    with pytest.raises(SystemExit, match=r"there is no config\.json in"):
        resnet18.load(str(tmp_path))
    with pytest.raises(SystemExit, match="needs 'resnet18'"):
        resnet18.load(small_gpt2)
    (tmp_path / "config.json").write_text('{"activation_function": "relu"}')
    with pytest.raises(SystemExit, match="activation_function = 'relu'"):
        distilgpt2.GPT2(str(tmp_path))
    with pytest.raises(SystemExit, match="as an image"):
        resnet18.main([tmp_path / "config.json"], model=small_resnet)


@pytest.fixture(scope="module")
def small_resnet(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("resnet"), np.random.default_rng(0)
    weights = {}
    for name, tensor in resnet18.ResNet18(4, 7).state_dict().items():
        values = tensor.numpy() * 2
        if tensor.ndim == 1:
            middle = 1 if name.endswith(("weight", "var")) else 0
            values = random.uniform(middle - 0.3, middle + 0.3, tensor.shape).astype(np.float32)
        weights[name] = torch.tensor(values)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    config = {"architecture": "resnet18", "num_features": 32, "num_classes": 7}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": RECIPE}))
    return str(folder)


def resnet18_in_pytorch(weights, x):
    def layer(x, convolution, norm, stride, padding):
        x = functional.conv2d(x, weights[f"{convolution}.weight"], None, stride, padding)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2, 3).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}" for stage in "1234" for block in "01"):
        halves = at in ("layer2.0", "layer3.0", "layer4.0")
        y = layer(x, f"{at}.conv1", f"{at}.bn1", 2 if halves else 1, 1).relu()
        if halves:
            x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2, 0)
        x = (x + layer(y, f"{at}.conv2", f"{at}.bn2", 1, 1)).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def picture(width=90, height=60):
    coarse = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


@small_or_published(resnet18.MODEL)
def test_logits_are_those_of_pytorch(small_resnet, name, tmp_path, capsys):
    model, path = name or small_resnet, tmp_path / "picture.png"
    config = config_of(model)
    picture().save(path)
    labels = tmp_path / "labels.txt"
    labels.write_text("".join(f"kind {n}\r\n" for n in range(config["num_classes"])), "utf-8-sig")
    (found,) = resnet18.main([path], 1, labels, model)
    weights = safetensors.torch.load_file(file_of(model, "model.safetensors"))
    pixels = torch.tensor(resnet18.pixels_of(path, config["pretrained_cfg"]))
    expected = resnet18_in_pytorch(weights, pixels[None])[0].numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    assert capsys.readouterr().out.endswith(f"%  kind {expected.argmax()}\n")


def test_an_image_reads_the_same_however_it_was_saved(tmp_path):
    def pixels(image, **options):
        image.save(tmp_path / "image.png", **options)
        return resnet18.pixels_of(tmp_path / "image.png", RECIPE)

    plain, gray = picture(60, 40), picture().convert("L")
    middle = np.asarray(plain)[2:38, 12:48] / 255
    expected = ((middle - RECIPE["mean"]) / RECIPE["std"]).transpose(2, 0, 1)
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held upright.
    turned = plain.transpose(Image.Transpose.ROTATE_90)
    for found in (pixels(plain), pixels(plain.convert("RGBA")), pixels(turned, exif=exif)):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    deep = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)
    for same in (deep, gray.convert("P")):
        np.testing.assert_array_equal(pixels(same), pixels(gray.convert("RGB")))
