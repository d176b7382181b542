"""Finding GPUs, and opening each of them once."""

import functools
import glob
import importlib
import os
import sys
import threading
from typing import NamedTuple, cast

from zyxc.backends.gpu.driver import Adapter, Platform
from zyxc.backends.gpu.memory import Device, require_unforked
from zyxc.errors import BackendError

# In the order of preference, for a GPU that several of them reach. Each is an extra too.
PLATFORMS = ("cuda", "opencl", "wgpu")
# Without one of these, Linux has no GPU, and no driver needs to be loaded to learn that.
_DEVICE_FILES = (
    "/dev/nvidia[0-9]*",
    "/proc/driver/nvidia/gpus/*",  # With no desktop, NVIDIA's are made only by the first use.
    "/dev/dri/renderD*",
    "/dev/kfd",
    "/dev/dxg",
    "/dev/mali*",
)

_opening = threading.RLock()
_opened: dict[str, Device] = {}


class Survey(NamedTuple):
    adapters: list[Adapter]
    obstacle: str  # why there are none
    process: int


def _platform(name: str) -> Platform:
    return cast(Platform, importlib.import_module(f"zyxc.backends.{name}.driver"))


@functools.cache
def survey(name: str) -> Survey:
    try:
        return Survey(_platform(name).adapters(), "", os.getpid())
    except ImportError as error:
        obstacle = f'{error}; run `pip install ".[{name}]"` in zyxc\'s folder'
    except BackendError as error:
        obstacle = str(error)
    except Exception as error:  # A broken driver must not keep a program from the other devices.
        obstacle = f"looking for its devices raised {error!r}; repair or remove its driver"
    return Survey([], obstacle, os.getpid())


def spelled(name: str, index: int) -> str:
    return f"{name}:{index}" if index else name


@functools.cache
def real_gpus() -> list[str]:
    """Those of the first platform that reaches any, so that none is listed twice."""
    if sys.platform == "linux" and not any(map(glob.glob, _DEVICE_FILES)):
        return []
    found: list[str] = []
    for name in PLATFORMS:
        real = {at: each for at, each in enumerate(survey(name).adapters) if each.is_real}
        if any(each.is_discrete for each in real.values()):
            return [spelled(name, at) for at in real]
        found = found or [spelled(name, at) for at in real]
    return found


def shrink_pools() -> None:
    for device in _opened.values():
        device.shrink()


def opened(device: str) -> Device:
    """For a canonical name."""
    name, _, index = device.partition(":")
    if device not in _opened:
        require_unforked(device, survey(name).process)
        with _opening:
            if device not in _opened:
                _opened[device] = Device(device, _platform(name).open_driver(int(index or 0)))
    return _opened[device]
