"""What a copy between two devices costs, measured once in each process."""

import functools
import time
from collections.abc import Callable

import numpy as np

from zyxc.backends.devices import HOST, copy_to_gpu

_SMALL, _LARGE = 1 << 10, 1 << 23
_SAMPLES = 5


def copy_seconds(source: str, target: str, nbytes: int) -> float:
    """Between two GPUs, a copy goes by way of the host."""
    if source == target or not nbytes:
        return 0.0
    legs = [(gpu, is_upload) for gpu, is_upload in ((source, False), (target, True)) if gpu != HOST]
    return sum(latency + nbytes * each for latency, each in (_measured(*leg) for leg in legs))


@functools.cache
def _measured(gpu: str, is_upload: bool) -> tuple[float, float]:
    """The latency of a copy, and its seconds per byte."""
    marker = copy_to_gpu(np.zeros(1, np.uint8), gpu)

    def seconds(nbytes: int) -> float:
        array = np.ones(nbytes, np.uint8)
        on_gpu = copy_to_gpu(array, gpu)
        if not is_upload:
            return _min_seconds(lambda: np.asarray(on_gpu))
        # An upload may still be under way when it returns, and a download waits for it.
        return _min_seconds(lambda: (copy_to_gpu(array, gpu), np.asarray(marker)))

    latency = seconds(_SMALL)
    return latency, max(0.0, seconds(_LARGE) - latency) / (_LARGE - _SMALL)


def _min_seconds(action: Callable[[], object]) -> float:
    samples = []
    for _ in range(_SAMPLES):
        began = time.perf_counter()
        action()
        samples.append(time.perf_counter() - began)
    return min(samples)
