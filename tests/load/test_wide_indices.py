"""GPU kernels index with 32 bits, except where an index could pass 2^31."""

import functools
import re

import pytest

from tests.kernel.checking import generator_for
from zyxc import BackendError, DType, Tape, Tensor
from zyxc.backends.cuda.dialect import CudaPrinter
from zyxc.backends.opencl.dialect import OpenCLPrinter
from zyxc.backends.wgpu.capabilities import Capabilities
from zyxc.backends.wgpu.dialect import WgslPrinter
from zyxc.graph import build
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.lower.fused_op import FusedOp

TARGET = GpuTarget(units=80, group_threads=256, group_bytes=16 << 10, offset_bytes=256)
SMALL, LARGE = 1003, 46_349  # whose square is just past 2^31
PRINTERS = {"opencl": OpenCLPrinter, "cuda": lambda: CudaPrinter(80)}
# Each takes a square table, and a few rows of indices into it.
KERNELS = {
    "elementwise": lambda table, _: table * 3,
    "reduce": lambda table, _: build.reduce(table, Op.MAX, [0]),
    "transpose": lambda table, _: build.permute(table, [1, 0]),
    "gather": lambda table, rows: build.gather(table, rows, 0),
    "scatter": lambda table, rows: build.scatter(table, rows, build.cast(rows, DType.U8), 0, None),
    "product": lambda table, rows: build.contract(
        table, "mk", build.cast(rows, DType.U8), "nk", "mn"
    ),
}


def sources(name, side, printer):
    table = build.placeholder(0, (side, side), DType.U8)
    rows = build.placeholder(1, (64, side), DType.I32)
    result = KERNELS[name](table, rows)
    layouts = tuple(tuple(range(len(node.shape))) for node in (table, rows, result))
    generator = generator_for(FusedOp(Program.capture([table, rows], [result]), layouts), TARGET)
    kernel = generator.kernel(generator.template.default)
    return [printer().code(function, kernel.arguments).source for function in kernel.functions]


def index_types(source):
    """Of the loops' counters, and of the group's and the thread's number."""
    return set(re.findall(r"(?:for \(|\{ const )(i\d\d) ", source))


@pytest.mark.parametrize("printer", PRINTERS.values(), ids=PRINTERS)
@pytest.mark.parametrize("name", KERNELS)
def test_the_type_follows_the_size(name, printer):
    assert all(index_types(source) == {"i32"} for source in sources(name, SMALL, printer))
    assert index_types(sources(name, LARGE, printer)[0]) == {"i64"}


@pytest.mark.parametrize("name", KERNELS)
def test_webgpu_refuses_what_it_cannot_index(name):
    printer = functools.partial(WgslPrinter, Capabilities(binding_bytes=1 << 32))
    assert sources(name, SMALL, printer)
    with pytest.raises(BackendError, match=r"counts past 2\*\*31"):
        sources(name, LARGE, printer)


@pytest.mark.unsampled
def test_wide_indices_run(compiled):
    x = Tensor([1, 2, 3, 4])
    with Tape(x) as tape:
        step = tape.freeze([x + Tensor.arange(2**36).reshape(4, -1)[:, -1]])
    assert step.replay([x])[0].tolist() == [row * 2**34 - 1 + row for row in (1, 2, 3, 4)]
