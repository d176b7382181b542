"""Translating wgpu's errors into zyxc's."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import wgpu

from zyxc.backends.gpu.driver import OutOfMemory, device_lost
from zyxc.errors import BackendError

_calls = threading.local()


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not getattr(_calls, "depth", 0)


# Errors in wgpu's log also arrive as exceptions. The program's own use of wgpu still logs.
wgpu.logger.addFilter(_is_not_ours)


@contextmanager
def translate_errors(
    invalid: type[BackendError] = BackendError, doing: str = "go on"
) -> Iterator[None]:
    """Around calls to wgpu. `invalid` is raised for a request that it turns down."""
    _calls.depth = getattr(_calls, "depth", 0) + 1
    try:
        yield
    except BackendError:
        raise
    except (wgpu.GPUError, RuntimeError) as error:
        reason = str(error).rpartition("Caused by:")[2].strip()
        if "device is lost" in reason or not isinstance(error, wgpu.GPUError):
            raise device_lost("WebGPU", " ".join(reason.split())) from None
        kind = OutOfMemory if isinstance(error, wgpu.GPUOutOfMemoryError) else invalid
        raise kind(f"WebGPU could not {doing}: {reason}") from None
    finally:
        _calls.depth -= 1
