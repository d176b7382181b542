"""Planning for as many threads as PyTorch has, and running on those very threads."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

from zyxc import settings
from zyxc.backends.c.runtime.team import Team, borrowing


@contextlib.contextmanager
def on_pytorchs_threads(count: int) -> Iterator[None]:
    """For a freeze. A count of threads in zyxc's own settings still has the last word."""
    parallel = _openmp_entry()
    with settings.at_most_threads(count), borrowing(Team(parallel, count) if parallel else None):
        yield


@functools.cache
def _openmp_entry() -> int | None:
    if not torch.backends.openmp.is_available():
        return None
    # Looking in a library also looks in those that it was linked with.
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(function, ctypes.c_void_p).value if function else None
