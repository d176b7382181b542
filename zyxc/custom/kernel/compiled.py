"""Calling a kernel on tensors."""

from __future__ import annotations

import threading

from zyxc import settings
from zyxc.backends.c.backend import CBackend
from zyxc.backends.devices import backend_for
from zyxc.backends.executable import Executable
from zyxc.custom.kernel.portable import OnBackend, Portable
from zyxc.errors import DTypeError, ShapeError, TapeError
from zyxc.graph.memory import copied
from zyxc.graph.node import form
from zyxc.kernel.template import Schedule
from zyxc.tensor.handle import from_array
from zyxc.tensor.recording import thread
from zyxc.tensor.tensor import Tensor


def host() -> CBackend:
    backend = backend_for("c", settings.current())
    assert isinstance(backend, CBackend)
    return backend


class Compiled:
    """Runs at once, outside any plan."""

    def __init__(self, kernel: Portable, schedule: Schedule | None = None) -> None:
        backend = host()
        scheduled = OnBackend(kernel, backend)
        routine = scheduled.routine(schedule or scheduled.guesses[0])
        self._inputs = kernel.inputs
        self._runner = backend.load(Executable.of_routine(routine, kernel.inputs, kernel.outputs))
        self._running = threading.Lock()

    def __call__(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        if thread.open:
            raise TapeError(
                "a compiled Kernel was called on an open tape, which could neither differentiate "
                "nor replay it; call it outside the tape, or pass it to zyxc.register_pattern"
            )
        if len(inputs) != len(self._inputs):
            raise TypeError(f"the kernel takes {len(self._inputs)} tensors, got {len(inputs)}")
        for slot, (given, wanted) in enumerate(zip(inputs, self._inputs, strict=True)):
            if not isinstance(given, Tensor):
                raise TypeError(f"the kernel's input {slot} needs a Tensor, got {type(given)}")
            if (given.shape, given.dtype) != wanted:
                raise (ShapeError if given.shape != wanted.shape else DTypeError)(
                    f"the kernel's input {slot} is {form(*wanted)}, got "
                    f"{form(given.shape, given.dtype)}; convert it, or build a kernel for that form"
                )
        arrays = [copied(given.numpy(), given.dtype) for given in inputs]
        with self._running:
            for slot, array in enumerate(arrays):
                self._runner.bind(slot, array)
            outputs = tuple(map(from_array, self._runner.run()))
        return outputs[0] if len(outputs) == 1 else outputs
