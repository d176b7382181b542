"""Calling a kernel on tensors."""

from __future__ import annotations

from zyxc import settings
from zyxc.backends.c.backend import CBackend
from zyxc.backends.devices import backend_for, canonical_device
from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Runner
from zyxc.custom.kernel.portable import Portable
from zyxc.custom.kernel.tunable import TunableKernel
from zyxc.errors import DTypeError, ShapeError, TapeError
from zyxc.graph.node import type_text
from zyxc.kernel.template import Schedule
from zyxc.locks import fork_safe_lock
from zyxc.tensor import eager
from zyxc.tensor.handle import from_array
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.recording import thread


def host() -> CBackend:
    backend = backend_for("c", settings.current())
    assert isinstance(backend, CBackend)
    return backend


class Compiled:
    """Runs at once, outside any plan, on the device that its inputs are on."""

    def __init__(self, kernel: Portable, schedule: Schedule | None = None) -> None:
        self._kernel, self._schedule, self._inputs = kernel, schedule, kernel.inputs
        self._runners: dict[str, Runner] = {}
        self._running = fork_safe_lock()
        self._runner(None)

    def _runner(self, device: str | None) -> Runner:
        device, kernel = canonical_device(device), self._kernel
        if device not in self._runners:
            backend = backend_for(device, settings.current()) or host()
            scheduled = TunableKernel(kernel, backend)
            routine = scheduled.routine(self._schedule or scheduled.default_schedules[0])
            executable = Executable.of_routine(routine, kernel.inputs, kernel.outputs)
            self._runners[device] = backend.load(executable)
        return self._runners[device]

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
                    f"the kernel's input {slot} is {type_text(*wanted)}, got "
                    f"{type_text(given.shape, given.dtype)}; convert it, or build a kernel for "
                    "that shape and dtype"
                )
        nodes = [given.realize()._node for given in inputs]
        device = next((node.device for node in nodes if node.device), None)
        with self._running:
            runner = self._runner(device)
            for slot, value in enumerate(eager.stored_values(nodes)):
                runner.bind(slot, value)
            outputs = tuple(from_array(value, device) for value in runner.run())
            runner.release(len(nodes))
        return outputs[0] if len(outputs) == 1 else outputs
