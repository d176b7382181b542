"""Running a plan that spans devices: executables in turn, and copies between them meanwhile."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from zyxc.backends.devices import HOST, moved
from zyxc.backends.executable import Executable, Form
from zyxc.backends.protocol import Backend
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.memory import Contents, Resident, copied

_COPYING_THREADS = 2
_NOTHING = np.empty(0, np.uint8)  # An empty value is made by no one.


class Stage(NamedTuple):
    """Its inputs and outputs are numbers, each of which names one value on one device."""

    device: str
    executable: Executable
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    passing: int  # the first inputs, which each replay gives anew
    writes_state: bool  # One stage does, and it makes all the checks first.


class Transfer(NamedTuple):
    source: int
    target: int
    device: str


class Split(NamedTuple):
    stages: tuple[Stage, ...]
    transfers: tuple[Transfer, ...]
    inputs: tuple[tuple[int, ...], ...]  # for each slot, the values that it is
    outputs: tuple[tuple[int, Form], ...]  # on the host
    home: str  # of the state

    @property
    def peak_bytes(self) -> int:
        """On all devices together, the copies aside."""
        return sum(stage.executable.peak_bytes for stage in self.stages)


class SplitRunner:
    """A copy starts on another thread as soon as its value exists, and only its reader waits."""

    def __init__(self, split: Split, backends: Mapping[str, Backend]) -> None:
        self._split = split
        self._runners = [backends[each.device].load(each.executable) for each in split.stages]
        self._given: dict[int, Contents] = {}
        self._is_input = {number for numbers in split.inputs for number in numbers}
        self._readers: dict[int, list[tuple[int, int]]] = {}
        for at, stage in enumerate(split.stages):
            for slot, number in enumerate(stage.inputs):
                self._readers.setdefault(number, []).append((at, slot))
        self._transfers: dict[int, list[Transfer]] = {}
        for transfer in split.transfers:
            self._transfers.setdefault(transfer.source, []).append(transfer)
        self._copier = ThreadPoolExecutor(_COPYING_THREADS, "zyxc-copy")

    def owned(self, contents: Contents) -> Contents:
        return _copy_on(self._split.home, contents)

    def bind(self, slot: int, contents: Contents) -> None:
        for number in self._split.inputs[slot]:
            self._given[number] = contents
            for stage, own_slot in self._readers.get(number, ()):
                self._runners[stage].bind(own_slot, contents)

    def release(self, count: int) -> None:
        for number in itertools.chain.from_iterable(self._split.inputs[:count]):
            del self._given[number]
        for stage, runner in zip(self._split.stages, self._runners, strict=True):
            runner.release(stage.passing)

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
            returned = self._is_input.intersection(number for number, _ in self._split.outputs)
            values |= {number: _copy_on(HOST, values[number]) for number in returned}
            for stage, runner in zip(self._split.stages, self._runners, strict=True):
                for slot, number in enumerate(stage.inputs):
                    if number not in self._is_input:
                        runner.bind(slot, fetch(number))
                for copy in of_inputs if stage.writes_state else ():
                    copy.result()  # It may be reading the state.
                for number, contents in zip(stage.outputs, runner.run(), strict=True):
                    publish(number, contents)
            return [_in_form(fetch(number), form) for number, form in self._split.outputs]
        finally:
            wait(arriving.values())


def _copy_on(device: str, contents: Contents) -> Contents:
    if device != HOST:
        return moved(contents, device)
    if isinstance(contents, Resident):
        return contents.read()
    return copied(contents, as_dtype(contents.dtype))


def _in_form(contents: Contents, form: Form) -> Array:
    return np.asarray(contents).reshape(-1).view(form.dtype.numpy).reshape(form.shape)
