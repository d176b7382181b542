"""Running a multi-device plan: one executable after another, overlapped with copies."""

import itertools
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from zyxc.backends.devices import HOST, copy_to_gpu
from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Backend
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.host.memory import Contents, Resident, copied
from zyxc.graph.node import TensorType

_COPYING_THREADS = 2
_NOTHING = np.empty(0, np.uint8)  # No stage produces an empty value.


class Stage(NamedTuple):
    """Its inputs and outputs are numbers, each of which names one value on one device."""

    device: str
    executable: Executable
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    per_replay: int  # how many of the first inputs each replay binds anew
    writes_state: bool  # Only one stage does, and it runs all the checks first.


class Transfer(NamedTuple):
    source: int
    target: int
    device: str


class MultiDeviceExecutable(NamedTuple):
    stages: tuple[Stage, ...]
    transfers: tuple[Transfer, ...]
    inputs: tuple[tuple[int, ...], ...]  # for each slot, the values that it is
    outputs: tuple[tuple[int, TensorType], ...]  # on the host
    state_device: str

    @property
    def peak_bytes(self) -> int:
        """On all devices together, the copies aside."""
        return sum(stage.executable.peak_bytes for stage in self.stages)


class MultiDeviceRunner:
    """A copy starts on another thread as soon as its value exists, and only its reader waits."""

    def __init__(self, executable: MultiDeviceExecutable, backends: Mapping[str, Backend]) -> None:
        self._executable = executable
        self._runners = [backends[each.device].load(each.executable) for each in executable.stages]
        self._given: dict[int, Contents] = {}
        self._is_input = {number for numbers in executable.inputs for number in numbers}
        self._readers: dict[int, list[tuple[int, int]]] = {}
        for at, stage in enumerate(executable.stages):
            for slot, number in enumerate(stage.inputs):
                self._readers.setdefault(number, []).append((at, slot))
        self._transfers: dict[int, list[Transfer]] = {}
        for transfer in executable.transfers:
            self._transfers.setdefault(transfer.source, []).append(transfer)
        self._copier = ThreadPoolExecutor(_COPYING_THREADS, "zyxc-copy")

    def owned(self, contents: Contents) -> Contents:
        return _copy_on(self._executable.state_device, contents)

    def bind(self, slot: int, contents: Contents) -> None:
        for number in self._executable.inputs[slot]:
            self._given[number] = contents
            for stage, own_slot in self._readers.get(number, ()):
                self._runners[stage].bind(own_slot, contents)

    def release(self, count: int) -> None:
        for number in itertools.chain.from_iterable(self._executable.inputs[:count]):
            del self._given[number]
        for stage, runner in zip(self._executable.stages, self._runners, strict=True):
            runner.release(stage.per_replay)

    def run(self) -> list[Array]:
        values, arriving = dict[int, Contents](), dict[int, Future[Contents]]()

        def publish(number: int, contents: Contents) -> None:
            values[number] = contents
            for _, target, device in self._transfers.get(number, ()):
                arriving[target] = self._copier.submit(_copy_on, device, contents)

        def fetch(number: int) -> Contents:
            if number in arriving:
                return arriving[number].result()
            return values.get(number, _NOTHING)

        try:
            for number, contents in self._given.items():
                publish(number, contents)
            of_inputs = list(arriving.values())
            # An input that is returned gets memory of its own, before any state changes.
            returned = self._is_input.intersection(number for number, _ in self._executable.outputs)
            values |= {number: _copy_on(HOST, values[number]) for number in returned}
            for stage, runner in zip(self._executable.stages, self._runners, strict=True):
                for slot, number in enumerate(stage.inputs):
                    if number not in self._is_input:
                        runner.bind(slot, fetch(number))
                for copy in of_inputs if stage.writes_state else ():
                    copy.result()  # It may be reading the state.
                for number, contents in zip(stage.outputs, runner.run(), strict=True):
                    publish(number, contents)
            return [_as_type(fetch(number), wanted) for number, wanted in self._executable.outputs]
        finally:
            wait(arriving.values())


def _copy_on(device: str, contents: Contents) -> Contents:
    if device != HOST:
        return copy_to_gpu(contents, device)
    if isinstance(contents, Resident):
        return contents.read()
    return copied(contents, as_dtype(contents.dtype))


def _as_type(contents: Contents, tensor_type: TensorType) -> Array:
    return np.asarray(contents).reshape(-1).view(tensor_type.dtype.numpy).reshape(tensor_type.shape)
