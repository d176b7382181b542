"""Large programs are checked in chunks, with the same verdicts."""

import numpy as np
import pytest

import zyxc
from zyxc import DType, Tensor
from zyxc.custom.tracing import trace
from zyxc.egraph import Operand
from zyxc.graph.interpreter import interpret
from zyxc.tune.verify import chunking, samples
from zyxc.tune.verify.error_bounds import ChunkedBounds, bound_of, error_bounds
from zyxc.tune.verify.oracle import Example, examples_for


def attention(q, k, v):
    steps = Tensor.arange(q.shape[-2])
    return (q @ k.mT).masked_fill(steps[:, None] < steps, -1e9).softmax(-1) @ v


def loss(h, w, labels):
    return (h @ w.T).cross_entropy(labels)


def with_gradients(f, count):
    def function(*xs):
        value, gradients = zyxc.value_and_grad(lambda *xs: f(*xs).sin().sum(), (*range(count),))(
            *xs
        )
        return [value, *gradients]

    return function


def dequantized(x, w, scale):
    return x @ (w.float() * scale[:, None]).T


def program_of(function, *types):
    operands = [Operand(*x) if isinstance(x[-1], DType) else Operand(x, DType.F32) for x in types]
    return trace("test", function, operands)


PROGRAMS = {
    "attention": (with_gradients(attention, 3), *[(1, 3, 21, 4)] * 3),
    "loss": (with_gradients(loss, 2), (19, 4), (37, 4), ((19,), DType.I64)),
    "dequantized": (dequantized, (2, 16), ((45, 16), DType.I8), (45,)),
    "distances": (lambda a, b: (a[:, None] - b).abs().sum(-1).min(1).values, (15, 5), (13, 5)),
    "convolution": (
        with_gradients(lambda x, w: x.conv2d(w, padding=1), 2),
        (3, 2, 6, 6),
        (4, 2, 3, 3),
    ),
    "views": (lambda x: Tensor.cat([x.exp()[2:], x.flip(0)]).reshape(4, -1).cumsum(1), (19, 14)),
    "sort": (lambda x: (x * 3).sort(1).values[:, 1:], (19, 14)),
}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK", 128)
    monkeypatch.setattr(chunking, "_HUGE", 512)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", PROGRAMS)
def test_chunks_give_the_values_and_the_bounds_of_the_whole(name):
    program = program_of(*PROGRAMS[name])
    example = Example(program, "normal", samples.STRICT["normal"])
    chunked = ChunkedBounds(program, example.inputs, bound_of)
    values, bounds = interpret(program, example.inputs), error_bounds(program, example.inputs)
    for at, lower in enumerate(chunked.lower()):
        np.testing.assert_allclose(example.expected[at], values[at], rtol=1e-3, atol=1e-4)
        np.testing.assert_allclose(chunked.full(at, []), bounds[at], rtol=0.2)
        assert (lower <= 1.2 * bounds[at]).all()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("at", [(0, 0), (0, -1), (-1, 0), (1, 20), (-1, -1)])
def test_one_wrong_element_is_found(at):
    program = program_of(*PROGRAMS["dequantized"])
    for example in examples_for(program, is_strict=True)[:3]:
        x, w, scale = (each.astype(np.float64) for each in example.inputs)
        got = (x @ w.T * scale).astype(np.float32)
        assert example.mismatch([got]) is None
        got[at] *= 1.01
        assert "1 of the 90 elements" in example.mismatch([got])


@pytest.mark.usefixtures("small_chunks")
def test_an_error_from_inside_a_large_value_is_explained_but_hides_no_other():
    program = program_of(lambda x: (x / 3 - 333).sum(1), (12, 40))
    example = Example(program, "offset", lambda random, shape: random.normal(1000, 1, shape))
    got = (example.inputs[0].astype(np.float64) / 3 - 333).sum(1).astype(np.float32) + 1e-3
    (lower,) = ChunkedBounds(program, example.inputs, bound_of).lower()
    assert (abs(got - example.expected[0]) > 4 * lower).any()
    wrong = got.copy()
    wrong[-1] += 0.1
    assert "1 of the 12 elements of output 0 differ; at [11]" in example.mismatch([wrong])
    assert example.mismatch([got]) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "types", "most"),
    [
        (attention, [(1, 2, 4096, 64)] * 3, 1 << 20),
        (with_gradients(attention, 3), [(1, 1, 4096, 64)] * 3, 1 << 20),
        (with_gradients(loss, 2), [(1024, 64), (32000, 64), ((1024,), DType.I64)], 1 << 22),
        (dequantized, [(8, 4096), ((8192, 4096), DType.I8), (8192,)], 1 << 20),
    ],
)
def test_large_intermediates_are_never_stored(function, types, most):
    assert chunking.largest_chunk(program_of(function, *types)) <= most


def test_a_large_input_has_no_two_equal_rows():
    (x,) = samples.inputs_for(program_of(lambda x: -x, (4096, 1024)), samples.STRICT["normal"])
    assert len({row.tobytes() for row in x}) == len(x)
