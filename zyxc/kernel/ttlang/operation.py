"""A computation as one TT-Lang operation: a reader, a compute kernel and a writer on each core."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.ir.computation import Computation, Element, Expression, Literal, Reduce
from zyxc.kernel.ir.index import Variable, ceil_div, volume
from zyxc.kernel.ir.loops import Buffer, Foreign
from zyxc.kernel.ttlang.emitter import OPERATIONS, TILE, Frame, Operand, Side, indented

LANGUAGE = "ttlang"
GRID_SIDE = 8  # cores, which every chip has at least
REDUCTIONS = {Op.ADD: ("reduce_sum", 0, "0"), Op.MAX: ("reduce_max", 0xFF800000, '-float("inf")')}
_BYTES = DType.F32.itemsize
_BLOCKS_IN_A_BUFFER = 2  # One is filled while the other is read.


class Operation:
    """Each core takes some blocks of the outputs, and for each walks along the `depth`."""

    def __init__(
        self,
        computation: Computation,
        batch: tuple[Variable, ...],
        sides: tuple[Side, Side, Side],
        factors: tuple[Expression, Expression] | None,
    ) -> None:
        """`sides` are the rows, the columns and the depth. A matmul gives its two `factors`."""
        rows, columns, self._depth = sides
        self._last = last = Frame("x", batch, rows, columns)
        self.blocks = volume(batch) * rows.blocks * columns.blocks
        self.cores = min(self.blocks, GRID_SIDE**2)
        self.buffers: dict[str, tuple[int, int]] = {}  # the dataflow buffers, with their shapes
        self._frames: list[Frame] = []  # of the loop over the depth
        self._before, self._step, self._after = list[str](), list[str](), list[str]()
        self._totals: list[str] = []
        if factors:
            self._frames = [Frame("a", batch, rows, self._depth)]
            self._frames.append(Frame("b", batch, self._depth, columns))
            self._multiply(computation.reductions[0], factors)
        elif computation.reductions:
            self._frames = [Frame("a", batch, rows, self._depth)]
            for reduction in computation.reductions:
                self._reduce(reduction)
        self._values = [last.value(value) for _, value in computation.outputs]
        self.outputs = [
            last.operand(f"y{at}", target, target.axes)
            for at, (target, _) in enumerate(computation.outputs)
        ]
        self._looped = [operand for frame in self._frames for operand in frame.operands]
        self.inputs = [*self._looped, *last.operands]
        self.buffers |= {each.name: each.shape for each in (*self.inputs, *self.outputs)}

    @property
    def memory_bytes(self) -> int:
        """Of one core's L1."""
        tiles = sum(map(math.prod, self.buffers.values()))
        return tiles * _BLOCKS_IN_A_BUFFER * TILE**2 * _BYTES

    @property
    def tensor_bytes(self) -> int:
        operands = (*self.inputs, *self.outputs)
        return sum(volume(x.batch) * x.rows.padded * x.columns.padded for x in operands) * _BYTES

    @property
    def tile_operations(self) -> int:
        """For one block."""
        each = [math.prod(x.shape) * (len(x.lines) + len(x.operands) + 1) for x in self._frames]
        last = math.prod(self._last.shape) * (len(self._last.lines) + len(self._last.operands) + 1)
        return self._depth.blocks * sum(each) + last

    def _stored(self, name: str, value: str, shape: tuple[int, int]) -> list[str]:
        self.buffers[name] = shape
        return indented(
            f"with {name}_buffer.reserve() as {name}_new", [f"{name}_new.store({value})"]
        )

    def _accumulate(
        self, start: str, shape: tuple[int, int], combine: Op, term: str, *waits: str
    ) -> str:
        """Returns the name of the accumulators' buffer."""
        name = f"sum{len(self._totals)}"
        self._before += self._stored(name, f"ttl.block.fill({start}, shape={shape})", shape)
        combined = OPERATIONS[combine].format(f"{name}_block", term)
        self._step += _waiting([*waits, name], self._stored(name, combined, shape))
        return name

    def _finish(self, reduction: Reduce, name: str) -> None:
        self._totals.append(name)
        self._last.known[reduction] = f"{name}_block"

    def _multiply(self, product: Reduce, factors: tuple[Expression, Expression]) -> None:
        """The matrix unit reads its operands from buffers, so computed ones are stored."""
        names, computed = [], []
        for name, frame, factor in zip(("left", "right"), self._frames, factors, strict=True):
            names.append(frame.masked(factor, self._depth, 0))
            if frame.lines:
                self._step += self._stored(name, names[-1], frame.shape)
                names[-1] = f"{name}_block"
                computed.append(name)
        term = " @ ".join(names)
        self._finish(product, self._accumulate("0", self._last.shape, Op.ADD, term, *computed))

    def _reduce(self, reduction: Reduce) -> None:
        """Blocks are combined element by element, and only their result along its rows."""
        (frame,), (function, identity, start) = self._frames, REDUCTIONS[reduction.combine]
        term = " * ".join(frame.masked(x, self._depth, identity) for x in reduction.factors)
        sums, shape = (
            self._accumulate(start, frame.shape, reduction.combine, term),
            self._last.shape,
        )
        total = f"ttl.math.{function}({sums}_block, dims=[-1], shape={shape})"
        self._after += _waiting([sums], self._stored(name := f"total_{sums}", total, shape))
        self._finish(reduction, name)

    def _along_depth(self, body: Sequence[str]) -> list[str]:
        return indented(f"for step in range({self._depth.blocks})", body) if body else []

    def _kernel(self, kind: str, name: str, body: Sequence[str]) -> list[str]:
        turns, rows, columns = (
            ceil_div(self.blocks, self.cores),
            self._last.rows,
            self._last.columns,
        )
        place = [
            f"batch = block // {rows.blocks * columns.blocks}",
            f"row = block // {columns.blocks} % {rows.blocks}",
            f"column = block % {columns.blocks}",
        ]
        turn = [
            f"block = ttl.node(dims=1) * {turns} + turn",
            *indented(f"if block < {self.blocks}", [*place * (kind != "compute"), *body]),
        ]
        loop = indented(f"for turn in range({turns})", turn)
        return ["", f"@ttl.{kind}()", *indented(f"def {name}()", loop)]

    def _compute(self) -> list[str]:
        terms = [line for frame in self._frames for line in frame.lines]
        step = _waiting([each.name for each in self._looped], [*terms, *self._step])
        lines = list(self._last.lines)
        for output, value in zip(self.outputs, self._values, strict=True):
            lines += self._stored(output.name, value, output.shape)
        epilogue = _waiting([*(each.name for each in self._last.operands), *self._totals], lines)
        return [*self._before, *self._along_depth(step), *self._after, *epilogue]

    def source(self, arguments: Sequence[Buffer]) -> str:
        reads = [*self._along_depth(_copies(self._looped)), *_copies(self._last.operands)]
        # A buffer takes its format from a tensor that has room for one of its blocks.
        largest = (Side(tiles=max(sizes)) for sizes in zip(*self.buffers.values(), strict=True))
        inputs = [Operand("like", Literal(DType.F32, 0), (), *largest), *self.inputs]
        tensors = [*inputs, *self.outputs]
        body = [
            f"{name}_buffer = ttl.make_dataflow_buffer_like("
            f"like, shape={shape}, block_count={_BLOCKS_IN_A_BUFFER})"
            for name, shape in self.buffers.items()
        ]
        body += self._kernel("datamovement", "read", reads)
        body += self._kernel("compute", "compute", self._compute())
        body += self._kernel("datamovement", "write", _copies(self.outputs, is_read=False))
        grid = min(self.cores, GRID_SIDE), ceil_div(self.cores, GRID_SIDE)
        lines = []
        for name, operands in (("INPUTS", inputs), ("OUTPUTS", self.outputs)):
            lines += [f"{name} = [", *(f"    {_view(x, arguments)}," for x in operands), "]"]
        lines += ["", f"@ttl.operation(grid={grid}, fp32_dest_acc_en=True)"]
        lines += indented(f"def zyxc_kernel({', '.join(each.name for each in tensors)})", body)
        return "".join(f"{line.rstrip()}\n" for line in lines)

    def function(self) -> Foreign:
        read, written = (
            [each.value.buffer for each in operands if isinstance(each.value, Element)]
            for operands in (self.inputs, self.outputs)
        )
        return Foreign(LANGUAGE, self.source, read, written)


def _waiting(names: Sequence[str], body: Sequence[str]) -> list[str]:
    waits = ", ".join(f"{name}_buffer.wait() as {name}_block" for name in names)
    return indented(f"with {waits}", body) if names else list(body)


def _copies(operands: Sequence[Operand], is_read: bool = True) -> list[str]:
    lines = []
    for each in operands:
        ends = f"{each.block}, tiles" if is_read else f"tiles, {each.block}"
        header = f"with {each.name}_buffer.{'reserve' if is_read else 'wait'}() as tiles"
        lines += indented(header, [f"transfer = ttl.copy({ends})", "transfer.wait()"])
    return lines


def _view(operand: Operand, arguments: Sequence[Buffer]) -> dict[str, Any]:
    """Where the host finds its elements, as the fields of the driver's `View`."""
    _, value, batch, rows, columns = operand
    view = {
        "dtype": value.dtype.name,
        "extents": [[axis.extent for axis in axes] for axes in (batch, rows.axes, columns.axes)],
        "padded": [rows.padded, columns.padded],
    }
    if isinstance(value, Literal):
        return view | {"bits": value.bits}
    strides = [value.index.terms.get(axis, 0) for axis in (*batch, *rows.axes, *columns.axes)]
    place = {"argument": arguments.index(value.buffer), "offset": value.index.offset}
    return view | place | {"strides": strides}
