"""Checking a trial: its values against the interpreter's, and its writes against guard zones."""

from __future__ import annotations

import functools
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from zyxc.autotune_db.records import Verdict
from zyxc.backends.protocol import DeviceRunner, GuardedArray
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.host.memory import allocate
from zyxc.graph.node import TensorType
from zyxc.graph.ops import Op
from zyxc.kernel.lower.fused_op import FusedOp, Tolerance
from zyxc.kernel.lower.indexing import Layout
from zyxc.tune.verify.oracle import Example, examples_for
from zyxc.tune.verify.samples import at_sizes

_GUARD_BYTES = 4096 + 64  # more than a page, so that buffers do not all share cache sets
_NAN_BYTE = 0xFF  # repeated, it is NaN in every float type
_OTHER_BYTE = 0x5A
_EXAMPLE_BYTES = 1 << 27  # Inputs beyond this are made again for each check, and so are results.


class Rejected(Exception):
    def __init__(self, verdict: Verdict, detail: str) -> None:
        super().__init__(verdict, detail)
        self.verdict = verdict
        self.detail = detail


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """End this process by SIGALRM if the block takes longer. Nothing gentler stops native code."""
    if not seconds:
        yield
        return
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class _Guarded:
    """A buffer between two guard zones."""

    def __init__(self, tensor_type: TensorType, layout: Layout, guard: Array) -> None:
        (shape, dtype), nbytes = tensor_type, tensor_type.nbytes
        whole = allocate((nbytes + 2 * _GUARD_BYTES,), DType.U8)
        before, self.bytes, after = np.split(whole, [_GUARD_BYTES, _GUARD_BYTES + nbytes])
        self._zones = {"before its start": before, "after its end": after}
        self._guard = before[:] = after[:] = guard
        self._unsigned = np.dtype(f"u{dtype.itemsize}")
        self.stored = self.bytes.view(dtype.numpy).reshape([shape[at] for at in layout])
        self.guarded = GuardedArray(whole, self.stored, _GUARD_BYTES)
        self.values = self.stored.transpose([layout.index(axis) for axis in range(len(layout))])

    @property
    def bits(self) -> Array:
        return self.values.view(self._unsigned)

    def holds(self, byte: int) -> Array:
        """Which elements consist of `byte` alone."""
        return np.asarray(self.bits == int.from_bytes(bytes([byte]) * self._unsigned.itemsize))

    def overwritten_side(self) -> str | None:
        zones = self._zones.items()
        return next((side for side, zone in zones if not np.array_equal(zone, self._guard)), None)


class Checker:
    """Test buffers for one fused op. Do not reuse it after a kernel has corrupted memory."""

    def __init__(
        self, fused_op: FusedOp, is_strict: bool, plain: DeviceRunner | None = None
    ) -> None:
        """A `plain` kernel gives the expected values in the interpreter's place."""
        oracle = functools.partial(_outputs_of, plain, fused_op) if plain else None
        self._examples = examples_for(fused_op.program, is_strict, oracle)
        if sizes := fused_op.smaller_sizes:
            case = at_sizes(fused_op.program, sizes)
            self._examples.append(Example(fused_op.program, f"live-size {list(sizes)}", case))
        self._program = fused_op.program
        self._loaded: Example | None = None
        self._tolerance = fused_op.tolerance or (_of_inner_rounding(fused_op) if plain else None)
        inputs, outputs = argument_types(fused_op)
        # Reading past an input gives NaN. Random bytes around outputs reveal any stray write.
        poison = np.full(_GUARD_BYTES, _NAN_BYTE, np.uint8)
        noise = np.random.default_rng(0).integers(1, _NAN_BYTE, _GUARD_BYTES, np.uint8)
        layouts = iter(fused_op.layouts)
        self._inputs = [_Guarded(tensor_type, next(layouts), poison) for tensor_type in inputs]
        self._outputs = [_Guarded(tensor_type, next(layouts), noise) for tensor_type in outputs]
        self.outputs = [output.stored for output in self._outputs]
        self.interpreter_seconds = self._examples[0].seconds
        given = sum(tensor_type.nbytes for tensor_type in inputs)
        results = sum(each.nbytes + 8 * each.size for each in self.outputs)  # with error bounds
        self._keep_inputs, self._keep_results = (
            self._examples[: 1 + _EXAMPLE_BYTES // max(1, n)] for n in (given + results, results)
        )
        self.nbytes = given * (1 + len(self._keep_inputs)) + results * (1 + len(self._keep_results))

    def bind(self, runner: DeviceRunner) -> None:
        for slot, buffer in enumerate(self._inputs):
            runner.bind(slot, buffer.stored)

    def check(self, runner: DeviceRunner, limit: float) -> None:
        """Raise Rejected unless the kernel is right. Leaves the inputs for timing in place."""
        for example in (*self._examples[1:], self._examples[0]):
            try:
                self._check_on(example, runner, limit)
            finally:
                if example not in self._keep_inputs:
                    example.forget(keep_results=example in self._keep_results)

    def check_again(self, runner: DeviceRunner, limit: float) -> None:
        self._check_on(self._examples[0], runner, limit)

    def _check_on(self, example: Example, runner: DeviceRunner, limit: float) -> None:
        if example is not self._loaded:
            for buffer, values in zip(self._inputs, example.inputs, strict=True):
                buffer.values[...] = values
            self._loaded = example
        live = [self._live(at, example.inputs) for at in self._program.outputs]
        try:
            self._check_written(runner, limit, live)
        except Rejected as fault:
            raise Rejected(fault.verdict, f"{fault.detail}, on {example.name} inputs") from None
        outputs = [
            output.values if used.all() else np.where(used, output.values, expected)
            for output, used, expected in zip(self._outputs, live, example.expected, strict=True)
        ]
        if mismatch := example.mismatch(outputs, self._tolerance):
            raise Rejected(Verdict.WRONG, mismatch)

    def _live(self, output: int, inputs: list[Array]) -> Array:
        """Which of its elements lie within the sizes among `inputs`."""
        shape, used = self._program.instructions[output].shape, np.asarray(True)
        for axis, stride, extent, size in dict(self._program.live).get(output, ()):
            along = np.arange(shape[axis]) // stride % extent < inputs[size]
            used = used & along.reshape(-1, *[1] * (len(shape) - axis - 1))
        return used

    def check_memory(self) -> None:
        """Raise Rejected if anything but the outputs has changed."""
        assert self._loaded
        for kind, buffers in (("output", self._outputs), ("input", self._inputs)):
            for number, buffer in enumerate(buffers):
                if side := buffer.overwritten_side():
                    raise Rejected(Verdict.OUT_OF_BOUNDS, f"next to {kind} {number}, {side}")
        for number, buffer in enumerate(self._inputs):
            given = self._loaded.inputs[number].view(buffer.bits.dtype)
            if not np.array_equal(buffer.bits, given):
                raise Rejected(Verdict.CHANGED_INPUT, f"input {number} changed")

    def _check_written(self, runner: DeviceRunner, limit: float, untouched: list[Array]) -> None:
        """Find unwritten outputs. Two poison bytes are tried, since one may be the right value."""
        for poison in (_NAN_BYTE, _OTHER_BYTE):
            for output in self._outputs:
                output.bytes[:] = poison
            with time_limit(limit):
                runner.probe([buffer.guarded for buffer in (*self._inputs, *self._outputs)])
            self.check_memory()
            untouched = [
                np.asarray(before & output.holds(poison))
                for before, output in zip(untouched, self._outputs, strict=True)
            ]
            if not any(each.any() for each in untouched):
                return
        number, missed = next(pair for pair in enumerate(untouched) if pair[1].any())
        raise Rejected(
            Verdict.WRONG,
            f"{missed.sum()} of the {missed.size} elements of output {number} were not written",
        )


def _outputs_of(runner: DeviceRunner, fused_op: FusedOp, inputs: list[Array]) -> list[Array]:
    layouts = iter(fused_op.layouts)
    for slot, array in enumerate(inputs):
        runner.bind(slot, array.transpose(next(layouts)).copy())
    return [
        np.asarray(output)
        .reshape([output.shape[at] for at in layout])
        .transpose(np.argsort(layout))
        for output, layout in zip(runner.run(), layouts, strict=True)
    ]


def _of_inner_rounding(fused_op: FusedOp) -> Tolerance | None:
    """A tile that is rounded to a narrow type may go either way, which NumPy is slow to bound."""
    steps = fused_op.program.instructions
    is_narrowed = any(each.op is Op.CAST and each.dtype.is_half for each in steps)
    return Tolerance(rtol=2**-8, atol=0.0) if fused_op.is_tiled and is_narrowed else None


def argument_types(fused_op: FusedOp) -> tuple[list[TensorType], list[TensorType]]:
    """Of the inputs and of the outputs."""
    program = fused_op.program
    types = [TensorType(each.shape, each.dtype) for each in program.instructions]
    return types[: program.input_count], [types[at] for at in program.outputs]
