"""One pattern for each layer of Llama matches all its occurrences, in PyTorch's model and ours."""

import collections
import contextlib

import numpy as np
import pytest
import torch
import transformers

import zyxc
from tests.custom.kernels import rms_gradient_in_c
from tests.egraph.layers import EPS, gradients, library_rms, linear_loss, rms, rotary
from tests.pytorch.harness import assert_like_eager, compiled
from zyxc import Tensor, nn
from zyxc.plan import planner
from zyxc.plan.fusion.saturated import SaturatedProgram
from zyxc.plan.patterns import registry
from zyxc.plan.patterns.broadcasts import broadcasts_alike

LAYERS, WIDTH, HEADS, VOCABULARY = 2, 16, 2, 50
NORMS = 2 * LAYERS + 1
EXPECTED = {"rms": NORMS, "swiglu": LAYERS, "rotary": 2 * LAYERS, "loss": 1}


@pytest.fixture
def matches(monkeypatch):
    """For each graph that is frozen, how often each pattern matches. No kernel is compiled."""
    counts, plan = [], planner._reference_plan

    def counting(program, options, note):
        own = [entry.pattern for entry in registry.active_patterns() if not entry.plugin]
        found = SaturatedProgram(program, options, own).alternatives.matches
        assert all(broadcasts_alike(x.pattern, x.operands, x.scalars) for x in found)
        counts.append(collections.Counter(match.pattern.name for match in found))
        return plan(program, options, note)

    monkeypatch.setattr(planner, "_reference_plan", counting)
    return counts


@contextlib.contextmanager
def llama_patterns(norm, dtype=zyxc.DType.F32):
    rows, row = Tensor.ones(4, 8, dtype=dtype), Tensor.ones(8, dtype=dtype)
    patterns = {
        "rms": (norm, [rows, row]),
        "rms-gradient": (gradients(norm), [rows, row, rows]),
        "swiglu": (lambda a, b: a.silu() * b, [rows, rows]),
        "rotary": (rotary, [Tensor.ones(2, 4, 8, dtype=dtype), rows, rows]),
        "loss": (linear_loss, [rows, rows, np.zeros(4, np.int64)]),
    }
    with contextlib.ExitStack() as stack:
        for name, (reference, example) in patterns.items():
            stack.enter_context(zyxc.register_pattern(name, reference, example, print))
        yield


@pytest.mark.slow
@pytest.mark.parametrize("norm", [rms, library_rms])
def test_hugging_face_llama(matches, norm):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=24,
        num_attention_heads=HEADS,
        num_key_value_heads=1,
        num_hidden_layers=LAYERS,
        rms_norm_eps=EPS,
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(VOCABULARY, (3, 7))

    def gradients_of(function):
        loss = function(input_ids=tokens, labels=tokens).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    with llama_patterns(norm):
        found = gradients_of(compiled(model, fullgraph=False))
    torch.testing.assert_close(found, gradients_of(model), rtol=1e-3, atol=1e-5)
    *forward, backward = matches
    assert sum(forward, collections.Counter()) == EXPECTED
    assert backward["rms-gradient"] == NORMS


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.before, self.after = norm, *(nn.RMSNorm(WIDTH) for _ in range(2))
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(7)
        )

    def forward(self, x, cos, sin):
        h = self.norm(x, self.before.weight)
        q, k, v = (
            f(h).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = rotary(q, cos, sin), rotary(k, cos, sin)
        heads = q.scaled_dot_product_attention(k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        h = self.norm(x, self.after.weight)
        return x + self.down(self.gate(h).silu() * self.up(h))


@pytest.mark.parametrize(("norm", "spelled"), [(rms, library_rms), (library_rms, rms)])
def test_native_llama(matches, norm, spelled):
    embedding, last = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH)
    blocks, head = [Block(spelled) for _ in range(LAYERS)], nn.Linear(WIDTH, VOCABULARY, bias=False)
    weights = [x for module in (embedding, *blocks, last, head) for x in module.parameters()]
    tokens, angles = Tensor(np.arange(24).reshape(3, 8)), Tensor.randn(7, WIDTH // HEADS)
    with llama_patterns(norm), zyxc.Tape(tokens) as tape:
        x = embedding(tokens[:, :-1])
        for block in blocks:
            x = block(x, angles.cos(), angles.sin())
        logits = head(spelled(x, last.weight))
        loss = logits.flatten(0, 1).cross_entropy(tokens[:, 1:].flatten())
        tape.freeze([loss, *tape.gradient(loss, weights)])
    # The gradient of SwiGLU's second input is a SwiGLU too.
    assert matches[-1] == EXPECTED | {"swiglu": 2 * LAYERS, "rms-gradient": NORMS}


@pytest.mark.slow
def test_a_gradient_kernel_runs_in_the_backward_graph(native, plans):
    def model(x, w):
        return x + torch.nn.functional.rms_norm(x.sin() + x, x.shape[-1:], w, EPS).tanh()

    example = [Tensor.ones(4, 8), Tensor.ones(8), Tensor.ones(4, 8)]
    x, w = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 6), (6,)))
    with zyxc.register_pattern("mine", gradients(rms), example, rms_gradient_in_c, force=True):
        assert_like_eager(model, x, w, options={"tune": 0})
    assert [kernel.pattern for plan in plans for kernel in plan.kernels if kernel.pattern] == [
        "mine"
    ]


@pytest.mark.slow
def test_a_miss_names_the_line_of_the_model(native):
    def model(x, w):
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
        return x * scale * w

    place = f"test_patterns.py:{model.__code__.co_firstlineno + 1}"
    with (
        zyxc.register_pattern("mine", rms, [Tensor.ones(4, 8), Tensor.ones(8)], print, force=True),
        pytest.warns(zyxc.ZyxcWarning, match=f"nearest at {place}, where .* with 1e-05"),
    ):
        compiled(model, options={"tune": 0})(torch.randn(3, 6), torch.randn(6))
