"""The loop IR as text, and its verifier. Set UPDATE_GOLDEN=1 to rewrite the listings."""

import dataclasses
import os
from pathlib import Path

import pytest

from tests.kernel.checking import generator_for
from tests.kernel.fused_ops import matmul
from zyxc import DType
from zyxc.graph import build
from zyxc.graph.program import Program
from zyxc.kernel.cpu.target import Target
from zyxc.kernel.ir.listing import listing, verify
from zyxc.kernel.ir.loops import Access, Define, If, Loop, Space, Store, walk
from zyxc.kernel.lower.fused_op import FusedOp

TARGET = Target(
    vector_bytes=16, registers=16, level1_bytes=1 << 15, level2_bytes=1 << 19, threads=1
)
GOLDEN = {
    "padded_square": (lambda x: build.pad(x * x, 0, 1, 0), [(3,)]),
    "matmul": (matmul, [(2, 5), (5, 4)]),
}


def generator_of(function, shapes, target=TARGET):
    inputs = [build.placeholder(slot, shape, DType.F32) for slot, shape in enumerate(shapes)]
    result = function(*inputs)
    layouts = tuple(tuple(range(len(node.shape))) for node in (*inputs, result))
    return generator_for(FusedOp(Program.capture(inputs, [result]), layouts), target)


def kernel_of(name):
    generator = generator_of(*GOLDEN[name])
    return generator.kernel(generator.template.default)


@pytest.mark.parametrize("name", GOLDEN)
def test_listing(name):
    path, text = Path(__file__).parent / "golden" / f"{name}.txt", listing(kernel_of(name)) + "\n"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text()


@pytest.mark.parametrize("shape", [(), (3,), (17,)])
def test_only_the_thread_that_overwrites_an_element_reads_it(shape):
    generator = generator_of(lambda x: x + x, [shape], dataclasses.replace(TARGET, threads=2))
    (function,) = generator.kernel({**generator.template.default, "threads": 2}).functions
    inner = (each for each in walk(function.body) if isinstance(each, Loop | If))
    blocks = [
        function.body,
        *(each.body if isinstance(each, Loop) else each.then for each in inner),
    ]
    loads = [
        [
            each.attr.index
            for each in block
            if isinstance(each, Define) and type(each.attr) is Access
        ]
        for block in blocks
    ]
    stores = [[each.access.index for each in block if isinstance(each, Store)] for block in blocks]
    assert any(loads) and loads == stores


def test_the_verifier_finds_a_buffer_that_is_not_declared():
    kernel = kernel_of("matmul")
    verify(kernel)
    outputs = tuple(buffer for buffer in kernel.arguments if buffer.space is Space.OUTPUT)
    with pytest.raises(ValueError, match="outside its scope"):
        verify(kernel._replace(arguments=outputs))
