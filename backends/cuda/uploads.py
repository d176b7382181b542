"""Copies from the host that overlap the work that is already queued."""

from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from zyxc.backends.cuda.context import Context, pycuda
from zyxc.graph.dtypes import Array
from zyxc.kernel.gpu.template import next_power_of_two

_MAX_STAGED_BYTES = 256 << 20
_MIN_BYTES = 1 << 20  # of a staging buffer, which bounds their number too


class _Staging(NamedTuple):
    memory: Any
    nbytes: int
    emptied: Any  # an event


class Uploads:
    """Queued work may still read the target. So an array goes to a staging buffer on another
    stream, and from there to the target when its turn comes.
    """

    def __init__(self, context: Context) -> None:
        self._stream = context.stream
        with context.current():
            self._side = pycuda().Stream(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._staging: list[_Staging] = []

    def upload(self, target: Any, array: Array) -> None:
        """The context must be current."""
        staging = None if self._stream.is_done() else self._free_staging(array.nbytes)
        stream = self._side if staging else self._stream
        pycuda().memcpy_htod_async(staging.memory if staging else target, array, stream)
        stream.synchronize()  # If `array` is page-locked, it has not been read yet.
        if staging:
            pycuda().memcpy_dtod_async(target, staging.memory, array.nbytes, self._stream)
            staging.emptied.record(self._stream)

    def _free_staging(self, nbytes: int) -> _Staging | None:
        size = max(_MIN_BYTES, next_power_of_two(nbytes))
        for each in self._staging:
            if each.nbytes == size and each.emptied.query():
                return each
        if size + sum(each.nbytes for each in self._staging) > _MAX_STAGED_BYTES:
            return None
        try:
            self._staging.append(_Staging(pycuda().mem_alloc(size), size, pycuda().Event()))
        except pycuda().MemoryError:
            return None
        return self._staging[-1]

    def free(self) -> None:
        """The stream must be idle."""
        while self._staging:
            self._staging.pop().memory.free()
