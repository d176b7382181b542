"""Running a padded plan at the sizes of its inputs."""

import itertools
import math
from collections.abc import Container, Hashable, Sequence
from typing import Any, cast

import numpy as np

from zyxc.backends.gpu.memory import DeviceArray
from zyxc.backends.gpu.runner import GpuRunner
from zyxc.backends.protocol import Runner
from zyxc.graph.dtypes import Array, as_dtype
from zyxc.graph.host.memory import Contents, Resident, allocate, copied
from zyxc.graph.node import Shape
from zyxc.graph.program import Program
from zyxc.graph.sizes.binding import Binder, Values
from zyxc.graph.sizes.padding import Digits, PaddedProgram
from zyxc.graph.sizes.symbols import most, symbols_in, value_of


class Uncropped(Resident):
    """An array that is the leading corner of `whole`, a buffer of the largest size."""

    def __init__(self, whole: Array, shape: Shape) -> None:
        super().__init__(shape, as_dtype(whole.dtype))
        self.whole = whole

    def read(self) -> Array:
        return copied(self.whole[tuple(map(slice, self.shape))], as_dtype(self.dtype))


class _Layout:
    """Where the elements of a tensor lie in a buffer of the largest size."""

    def __init__(self, shape: Shape, axes: Sequence[Digits]) -> None:
        self._sizes, self._digits = shape, [digit for axis in axes for digit in axis]
        self._bounds = tuple(map(most, self._digits))
        self.has_holes = any(type(digit) is not int for axis in axes for digit in axis[1:])

    def resize(self, values: Values) -> None:
        self.shape = tuple([value_of(size, values) for size in self._sizes])
        self._live = tuple([slice(value_of(digit, values)) for digit in self._digits])

    def live(self, buffer: Array) -> Array:
        """A view, with an axis for each digit."""
        return buffer.reshape(self._bounds)[self._live]

    @property
    def span(self) -> int:
        """The elements at the start of the buffer among which are all the live ones."""
        return int(self._live[0].stop * math.prod(self._bounds[1:]))

    def fetched(self, contents: Contents) -> Array:
        """The buffer in host memory. From a GPU, only its span is copied."""
        if not isinstance(contents, DeviceArray):
            return np.asarray(contents)
        whole = allocate(contents.shape, as_dtype(contents.dtype))
        contents.device.download(contents.block, whole.reshape(-1)[: self.span])
        return whole


class VaryingRunner:
    """Copies inputs into buffers of the largest size, and outputs out of them."""

    def __init__(self, program: Program, padded: PaddedProgram, runner: Runner) -> None:
        self._padded, self._runner = padded, runner
        self._binder = Binder([each.shape for each in program.inputs], program.guards)
        # Most tensors share a few layouts, and a cache that grows resizes them on every run.
        self._layouts: dict[Hashable, _Layout] = {}
        self._inputs = {
            slot: layout
            for slot, each in enumerate(program.inputs)
            if (layout := self._layout(each.shape, padded.inputs[slot]))
        }
        inputs = padded.program.inputs
        self._buffers = {at: allocate(inputs[at].shape, inputs[at].dtype) for at in self._inputs}
        shapes = (program.instructions[at].shape for at in program.outputs)
        self._outputs = list(map(self._layout, shapes, padded.outputs))
        self._sizes = [allocate((), each.dtype) for each in inputs[program.input_count :]]
        self._updated = [slot for slot, _ in program.updates if slot in self._inputs]
        self._first_size = program.input_count
        self._given: dict[int, Any] = {}
        self._uncropped: Container[int] = ()
        self._shapes: dict[int, Shape] | None = None

    def _layout(self, shape: Shape, axes: Sequence[Digits]) -> _Layout | None:
        if not symbols_in(shape):
            return None
        return self._layouts.setdefault((shape, *axes), _Layout(shape, axes))

    def leave_uncropped(self, outputs: Sequence[int]) -> None:
        """Return each of these as `Uncropped`, unless it has holes. Binding that takes no copy."""
        self._uncropped = set(outputs)

    def owned(self, contents: Contents) -> Contents:
        return self._runner.owned(contents)

    def bind(self, slot: int, contents: Contents) -> None:
        if slot in self._inputs:
            self._given[slot] = contents
        else:
            self._runner.bind(slot, contents)

    def run(self) -> list[Contents]:
        shapes = {slot: array.shape for slot, array in self._given.items()}
        if shapes != self._shapes:
            self._resize(self._binder.values(shapes))
            self._shapes = shapes
        state: dict[int, Contents] = {}
        for slot, layout in self._inputs.items():
            whole: Contents = (array := self._padded_input(slot))
            if slot in self._updated:
                whole = state[slot] = self._runner.owned(array)
            elif isinstance(self._runner, GpuRunner):
                whole = array.reshape(-1)[: layout.span]
            self._runner.bind(slot, whole)
        for slot, size in enumerate(self._sizes, self._first_size):
            self._runner.bind(slot, size)
        outputs = self._runner.run()
        for slot, whole in state.items():
            layout = self._inputs[slot]
            _overwrite(self._given[slot], layout.live(layout.fetched(whole)).reshape(layout.shape))
        return list(itertools.starmap(self._cropped_output, enumerate(outputs)))

    def _resize(self, values: Values) -> None:
        self._shapes = None
        for array, size in zip(self._sizes, self._padded.sizes, strict=True):
            array[...] = value_of(size, values)
        for layout in self._layouts.values():
            layout.resize(values)

    def _padded_input(self, slot: int) -> Array:
        given, layout, buffer = self._given[slot], self._inputs[slot], self._buffers[slot]
        is_padded = isinstance(given, Uncropped) and given.whole.shape == buffer.shape
        if is_padded and not layout.has_holes:
            return cast(Uncropped, given).whole
        live = layout.live(buffer)
        live[...] = np.asarray(given).reshape(live.shape)
        return buffer

    def _cropped_output(self, at: int, contents: Contents) -> Contents:
        if (layout := self._outputs[at]) is None:
            return contents
        whole = layout.fetched(contents)
        if at in self._uncropped and not layout.has_holes:
            return Uncropped(whole, layout.shape)
        return copied(layout.live(whole), as_dtype(whole.dtype)).reshape(layout.shape)

    def release(self, count: int) -> None:
        self._runner.release(count)
        self._given = {slot: array for slot, array in self._given.items() if slot >= count}


def _overwrite(state: Any, values: Array) -> None:
    if isinstance(state, DeviceArray):
        state.device.upload(state.block, np.ascontiguousarray(values))
    else:
        state[...] = values
