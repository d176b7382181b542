"""TT-Lang's simulator as a device. Values stay on the host, and each kernel gets them as tiles."""

from __future__ import annotations

import importlib
import importlib.metadata
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code
from zyxc.backends.gpu.driver import Adapter, Addition, Launch, OutOfMemory, Region, executed
from zyxc.backends.protocol import CompileError
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array, DType, from_bits
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.ttlang.generator import TtLangGenerator
from zyxc.kernel.ttlang.operation import GRID_SIDE

_PACKAGE = "tt-lang-sim"


def adapters() -> list[Adapter]:
    """The simulator is imported only when it is opened, since it imports PyTorch."""
    version = importlib.metadata.version(_PACKAGE)
    return [Adapter(f"Tenstorrent's simulator, {_PACKAGE} {version}", is_real=False)]


def open_driver(index: int) -> SimulatorDriver:
    is_first = "ttl.sim" not in sys.modules
    try:
        simulator = importlib.import_module("ttl.sim")
    except ImportError as error:
        raise BackendError(
            f'{_PACKAGE} cannot be imported ({error}); run `pip install ".[tenstorrent]"` in '
            "zyxc's folder"
        ) from None
    if is_first:  # Importing it makes `torch.bfloat16` and `torch.float16` mean F32, for everyone.
        simulator.ttnn.set_disable_float32_promotion(True)
    return SimulatorDriver(simulator)


class View(NamedTuple):
    """A kernel's tensor, as strided elements of an argument or as one constant."""

    dtype: str
    extents: list[list[int]]  # of the axes of its batch, of its rows and of its columns
    padded: list[int]  # the rows and the columns of each matrix
    argument: int | None = None
    offset: int = 0
    strides: Sequence[int] = ()
    bits: int = 0

    def elements(self, arguments: Sequence[Region]) -> Array:
        dtype, shape = DType[self.dtype], [size for axes in self.extents for size in axes]
        if self.argument is None:
            return np.broadcast_to(from_bits(self.bits, dtype), shape)
        memory, start, _ = arguments[self.argument]
        start += self.offset * dtype.itemsize
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(shape, dtype.numpy, memory.contents, start, strides)

    def tiles(self) -> tuple[Array, Array]:
        """Zeros for the whole tensor, and the part of them that is not padding."""
        batch, rows, columns = map(math.prod, self.extents)
        whole = np.zeros((batch, *self.padded), np.float32)
        return whole.reshape(-1, self.padded[1]), whole[:, :rows, :columns]


class _Kernel(NamedTuple):
    operation: Callable[..., None]
    inputs: list[View]
    outputs: list[View]


class SimulatorDriver:
    def __init__(self, simulator: Any) -> None:
        self._ttl, self._ttnn = simulator.ttl, simulator.ttnn
        self._from_numpy = importlib.import_module("torch").from_numpy
        self._kernels: dict[str, _Kernel] = {}  # by the digest of the code
        self.description = adapters()[0].description
        self.target = GpuTarget(GRID_SIDE**2, group_threads=1, group_bytes=0, offset_bytes=4)
        version = importlib.metadata.version(_PACKAGE)
        self.additions: Sequence[Addition] = [
            Addition(TtLangGenerator.name, version, TtLangGenerator)
        ]

    def printer(self) -> None:
        return None

    def allocate(self, nbytes: int) -> _Memory:
        try:
            return _Memory(nbytes)
        except MemoryError:
            raise OutOfMemory("the simulator could not allocate") from None

    def upload(self, handle: _Memory, array: Array) -> None:
        handle.contents[: array.size] = array

    def download(self, handle: _Memory, array: Array) -> None:
        array[:] = handle.contents[: array.size]

    def copy(self, source: _Memory, target: _Memory, nbytes: int) -> None:
        target.contents[:nbytes] = source.contents[:nbytes]

    def finish(self) -> None:
        """All work is done by the time that its call returns."""

    def compile(self, codes: Sequence[Code], cache: Cache) -> None:
        for code in codes:
            if code.digest not in self._kernels:
                found = executed(code, ttl=self._ttl)
                views = ([View(**each) for each in found[name]] for name in ("INPUTS", "OUTPUTS"))
                self._kernels[code.digest] = _Kernel(found[code.symbol], *views)

    def run(self, launch: Launch) -> None:
        operation, inputs, outputs = self._kernels[launch.code.digest]
        tensors = []
        for view in inputs:
            whole, used = view.tiles()
            used[...] = view.elements(launch.arguments).reshape(used.shape)
            tensors.append(self._tensor(whole))
        results = [view.tiles() for view in outputs]
        written = [self._tensor(whole) for whole, _ in results]
        try:
            operation(*tensors, *written)
        except MemoryError:
            raise
        except Exception as error:
            raise CompileError(f"Tenstorrent's simulator refused a kernel: {error}") from None
        for view, tensor, (whole, used) in zip(outputs, written, results, strict=True):
            whole[...] = self._ttnn.to_torch(tensor).numpy()
            target = view.elements(launch.arguments)
            target[...] = used.reshape(target.shape)

    def _tensor(self, matrix: Array) -> Any:
        ttnn = self._ttnn
        return ttnn.from_torch(self._from_numpy(matrix), ttnn.float32, layout=ttnn.TILE_LAYOUT)

    def batch(self, launches: Sequence[Launch]) -> _Batch:
        return _Batch(self, list(launches))


class _Memory:
    def __init__(self, nbytes: int) -> None:
        self.contents = np.empty(nbytes, np.uint8)


class _Batch(NamedTuple):
    driver: SimulatorDriver
    launches: list[Launch]

    def replace(self, at: int, launch: Launch) -> None:
        self.launches[at] = launch

    def submit(self) -> None:
        for launch in self.launches:
            self.driver.run(launch)

    def seconds(self, repeats: int) -> float:
        """The simulator's own time, which says nothing about a chip's."""
        began = time.perf_counter()
        for _ in range(repeats):
            self.submit()
        return (time.perf_counter() - began) / repeats
