"""The loop IR as text, and its verifier. Set UPDATE_GOLDEN=1 to rewrite the listings."""

import os
from pathlib import Path

import pytest

from tests.kernel.pieces import matmul
from zyxc import DType
from zyxc.graph import build
from zyxc.graph.program import Program
from zyxc.kernel.generator import Generator
from zyxc.kernel.listing import listing, verify
from zyxc.kernel.loops import Space
from zyxc.kernel.lowering import Piece
from zyxc.kernel.target import Target

TARGET = Target(
    vector_bytes=16, registers=16, level1_bytes=1 << 15, level2_bytes=1 << 19, threads=1
)
GOLDEN = {
    "padded_square": (lambda x: build.pad(x * x, 0, 1, 0), [(3,)]),
    "matmul": (matmul, [(2, 5), (5, 4)]),
}


def kernel_of(name):
    function, shapes = GOLDEN[name]
    inputs = [build.placeholder(slot, shape, DType.F32) for slot, shape in enumerate(shapes)]
    result = function(*inputs)
    layouts = tuple(tuple(range(len(node.shape))) for node in (*inputs, result))
    generator = Generator(Piece(Program.capture(inputs, [result]), layouts), TARGET)
    return generator.kernel(generator.template.default)


@pytest.mark.parametrize("name", GOLDEN)
def test_listing(name):
    path, text = Path(__file__).parent / "golden" / f"{name}.txt", listing(kernel_of(name)) + "\n"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text()


def test_the_verifier_finds_a_buffer_that_is_not_declared():
    kernel = kernel_of("matmul")
    verify(kernel)
    outputs = tuple(buffer for buffer in kernel.arguments if buffer.space is Space.OUTPUT)
    with pytest.raises(ValueError, match="outside its scope"):
        verify(kernel._replace(arguments=outputs))
