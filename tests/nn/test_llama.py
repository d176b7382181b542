"""The Llama and LoRA examples against transformers, on small random weights and the real ones."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from bench import decode, generation
from bench import lora as race
from examples import llama, lora
from examples.writer import Writer
from zyxc import Tensor, jit, manual_seed

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("llama")]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"vocab_size": 61, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        eos_token_id=60,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    words = {chr(65 + number): number for number in range(61)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="B"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.mark.parametrize("name", [None, pytest.param(llama.MODEL, marks=pytest.mark.published)])
def test_greedy_tokens_are_those_of_transformers(small, name):
    model, prompt = name or small, np.random.default_rng(0).integers(1, 61, 35).tolist()
    reference = transformers.LlamaForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = generation.greedy_tokens(reference, prompt, 15)
    assert list(Writer(llama.Llama(model), 50).continuation(prompt)) == expected


@pytest.mark.parametrize(("kind", "error"), [("BF16", 1e-5), ("Q8_0", 0.05)])
def test_a_gguf_file_gives_the_same_logits(small, tmp_path, kind, error):
    decode.write_gguf(small, path := tmp_path / "model.gguf", kind)
    tokens = Tensor.randint(0, 61, (2, 9))
    found, expected = (jit(llama.Llama(small, each))(tokens).numpy() for each in (path, None))
    assert np.linalg.norm(found - expected) < error * np.linalg.norm(expected)


def test_accumulated_gradients_are_those_of_one_batch(small):
    def losses(cuts):
        manual_seed(0)
        network, rows = llama.Llama(small), np.random.default_rng(0).integers(61, size=(3, 9))
        network.adapt(4)
        trainer = lora.Trainer(network, 0.01)
        return [trainer.step(np.split(rows, cuts)) for _ in range(3)]

    assert losses([2]) == pytest.approx(losses([]), rel=1e-4)


def test_adapters_on_a_quantized_model_learn_a_text(small, tmp_path):
    (text := tmp_path / "text.txt").write_text("C D E F " * 9)
    path = tmp_path / "adapters.safetensors"
    losses = lora.main(path, text, 60, 2, 2, 8, 8, 0.02, model=small, bits=4)
    assert losses[-1] < losses[0] / 4
    assert llama.main("C D", 4, model=small, bits=4, adapters=path) == [4, 5, 2, 3]


def test_the_race_agrees_with_pytorch(small, capsys):
    with pytest.raises(SystemExit, match="False"):
        race.main(["--model", small, "--tune", "0", "--rounds", "1", "--turn", "0.01"])
    assert "torch" in capsys.readouterr().out
