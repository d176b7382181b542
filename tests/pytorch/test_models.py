"""Whole models give eager PyTorch's results and gradients, and none of their ops falls back."""

import copy

import pytest
import torch
import transformers
from torch import nn

from tests.pytorch.harness import assert_like_eager, compiled, no_fallback

_VOCABULARY = 50
_SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


def _text(masked=True):
    tokens = torch.randint(_VOCABULARY, (3, 7))
    mask = (torch.arange(7) < torch.tensor([[7], [4], [6]])).long()
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "labels": labels} | ({"attention_mask": mask} if masked else {})


def _images():
    return {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.tensor([0, 1, 1, 0])}


def _gpt2(**more):
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 16}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=_VOCABULARY, **sizes, **ends, **more)
    return transformers.GPT2LMHeadModel(config)


def _bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=_VOCABULARY, **_SMALL))


def _resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return transformers.ResNetForImageClassification(config)


def _llama():
    config = transformers.LlamaConfig(vocab_size=_VOCABULARY, num_key_value_heads=1, **_SMALL)
    return transformers.LlamaForCausalLM(config)


def _t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=_VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def _vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, **_SMALL)
    return transformers.ViTForImageClassification(config)


def _train(model, run, batches):
    torch.manual_seed(3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    history = []
    for batch in batches:
        optimizer.zero_grad()
        loss = run(**batch).loss
        loss.backward()
        history.append((loss.detach(), [each.grad for each in model.parameters()]))
        optimizer.step()
    return history, model.state_dict()


@pytest.mark.parametrize(
    ("build", "batch", "device"),
    [
        (_gpt2, _text, "c"),
        (_bert, _text, "reference"),
        (_resnet, _images, "c"),
        (_llama, lambda: _text(masked=False), "reference"),
        (_t5, _text, "reference"),
        (_vit, _images, "reference"),
    ],
    ids=["gpt2", "bert", "resnet", "llama", "t5", "vit"],
)
def test_hugging_face_models_train_as_in_eager_pytorch_with_their_dropout(build, batch, device):
    model, batches = build().train(), [batch(), batch()]
    twin = copy.deepcopy(model)
    with no_fallback():
        found = _train(twin, compiled(twin, fullgraph=False, options={"device": device}), batches)
    torch.testing.assert_close(found, _train(model, model, batches), rtol=1e-3, atol=1e-4)


def test_gpt2_generates_the_same_tokens():
    model, prompt = _gpt2().eval(), torch.tensor([[3, 1, 4]])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    model.forward = compiled(model.forward)
    with no_fallback():
        assert model.generate(prompt, **options).tolist() == expected.tolist()


def test_a_transformer_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    assert_like_eager(layer, torch.randn(2, 5, 8, requires_grad=True))


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, {"src_key_padding_mask": torch.arange(5) > torch.tensor([[2], [4]])}),
        ({"norm_first": True, "activation": "gelu"}, {"src_mask": torch.ones(5, 5).triu(1) > 0}),
    ],
)
def test_a_transformer_layer_in_inference(options, masks):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    with torch.no_grad():
        assert_like_eager(lambda x: layer(x, **masks), torch.randn(2, 5, 8))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_image_layers(layout):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        nn.MaxPool2d(3, 2, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.utils.parametrizations.weight_norm(nn.ConvTranspose2d(4, 4, 3, stride=2, groups=2)),
        nn.PReLU(4),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.SiLU(),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.Dropout2d(0.3),
        nn.Upsample(scale_factor=1.5),
        nn.AdaptiveAvgPool2d(1),
    ).to(memory_format=layout)
    assert_like_eager(model, torch.randn(2, 3, 8, 8).to(memory_format=layout).requires_grad_())
