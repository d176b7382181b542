"""Scratch buffers for one piece, and the checks that a kernel must pass on them."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from zyxc.autotune_db.records import Verdict
from zyxc.backends.executable import Form
from zyxc.backends.protocol import DeviceRunner, Fenced
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.memory import allocate
from zyxc.kernel.frame import Layout
from zyxc.kernel.lowering import Piece
from zyxc.tune.oracle import Example, examples_for

_GUARD_BYTES = 4096 + 64  # more than a page, so that buffers do not all share cache sets
_NAN_BYTE = 0xFF  # repeated, it is NaN in every float type
_OTHER_BYTE = 0x5A


class Rejected(Exception):
    def __init__(self, verdict: Verdict, detail: str) -> None:
        super().__init__(verdict, detail)
        self.verdict = verdict
        self.detail = detail


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """End this process by SIGALRM if the block takes longer. Nothing gentler stops native code."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class _Guarded:
    """A buffer between two guard zones."""

    def __init__(self, form: Form, layout: Layout, guard: Array) -> None:
        whole = allocate((form.nbytes + 2 * _GUARD_BYTES,), DType.U8)
        before, self.bytes, after = np.split(whole, [_GUARD_BYTES, _GUARD_BYTES + form.nbytes])
        self._zones = {"before its start": before, "after its end": after}
        self._guard = before[:] = after[:] = guard
        self._unsigned = np.dtype(f"u{form.dtype.itemsize}")
        self.stored = self.bytes.view(form.dtype.numpy).reshape([form.shape[at] for at in layout])
        self.fenced = Fenced(whole, self.stored, _GUARD_BYTES)
        self.values = self.stored.transpose([layout.index(axis) for axis in range(len(layout))])

    @property
    def bits(self) -> Array:
        return self.values.view(self._unsigned)

    def holds(self, byte: int) -> Array:
        """Which elements consist of `byte` alone."""
        return np.asarray(self.bits == int.from_bytes(bytes([byte]) * self._unsigned.itemsize))

    def breach(self) -> str | None:
        zones = self._zones.items()
        return next((side for side, zone in zones if not np.array_equal(zone, self._guard)), None)


class Bench:
    """After a rejection for writing where it should not, a bench is not to be used again."""

    def __init__(self, piece: Piece, is_strict: bool) -> None:
        self._examples = examples_for(piece.program, is_strict)
        self._loaded: Example | None = None
        inputs, outputs = forms_of(piece)
        # Reading past an input gives NaN, and nothing that a kernel computes looks like noise.
        poison = np.full(_GUARD_BYTES, _NAN_BYTE, np.uint8)
        noise = np.random.default_rng(0).integers(1, _NAN_BYTE, _GUARD_BYTES, np.uint8)
        layouts = iter(piece.layouts)
        self._inputs = [_Guarded(form, next(layouts), poison) for form in inputs]
        self._outputs = [_Guarded(form, next(layouts), noise) for form in outputs]
        self.outputs = [output.stored for output in self._outputs]
        self.interpreter_seconds = self._examples[0].seconds
        # The buffers and each example, whose radii may take eight bytes an element.
        stored = sum(form.nbytes for form in (*inputs, *outputs))
        radii = 8 * sum(output.size for output in self.outputs)
        self.nbytes = stored + len(self._examples) * (stored + radii)

    def bind(self, runner: DeviceRunner) -> None:
        for slot, buffer in enumerate(self._inputs):
            runner.bind(slot, buffer.stored)

    def check(self, runner: DeviceRunner, limit: float) -> None:
        """Raise Rejected unless the kernel is right. Leaves the inputs for timing in place."""
        for example in (*self._examples[1:], self._examples[0]):
            self._check_on(example, runner, limit)

    def check_again(self, runner: DeviceRunner, limit: float) -> None:
        self._check_on(self._examples[0], runner, limit)

    def _check_on(self, example: Example, runner: DeviceRunner, limit: float) -> None:
        if example is not self._loaded:
            for buffer, values in zip(self._inputs, example.inputs, strict=True):
                buffer.values[...] = values
            self._loaded = example
        self._check_written(runner, limit)
        if mismatch := example.mismatch([output.values for output in self._outputs]):
            raise Rejected(Verdict.WRONG, mismatch)

    def check_memory(self) -> None:
        """Raise Rejected if anything but the outputs has changed."""
        assert self._loaded
        for kind, buffers in (("output", self._outputs), ("input", self._inputs)):
            for number, buffer in enumerate(buffers):
                if side := buffer.breach():
                    raise Rejected(Verdict.OUT_OF_BOUNDS, f"next to {kind} {number}, {side}")
        for number, buffer in enumerate(self._inputs):
            given = self._loaded.inputs[number].view(buffer.bits.dtype)
            if not np.array_equal(buffer.bits, given):
                raise Rejected(Verdict.CHANGED_INPUT, f"input {number} changed")

    def _check_written(self, runner: DeviceRunner, limit: float) -> None:
        """One poison may be the right value of an element, but two cannot both be."""
        untouched = [np.asarray(True)] * len(self._outputs)
        for poison in (_NAN_BYTE, _OTHER_BYTE):
            for output in self._outputs:
                output.bytes[:] = poison
            with time_limit(limit):
                runner.probe([buffer.fenced for buffer in (*self._inputs, *self._outputs)])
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


def forms_of(piece: Piece) -> tuple[list[Form], list[Form]]:
    """Of the inputs and of the outputs."""
    program = piece.program
    forms = [Form(each.shape, each.dtype) for each in program.instructions]
    return forms[: program.input_count], [forms[at] for at in program.outputs]
