"""Finding GPUs and other accelerators, and opening each of them once."""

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
GPUS = ("cuda", "hip", "opencl", "wgpu")
PLATFORMS = (*GPUS, "tenstorrent")
# Without one of these, Linux has no GPU, and no driver needs to be loaded to learn that.
_DEVICE_FILES = (
    "/dev/nvidia[0-9]*",
    "/proc/driver/nvidia/gpus/*",  # Headless, NVIDIA's /dev files appear only on first use.
    "/dev/dri/renderD*",
    "/dev/kfd",
    "/dev/dxg",
    "/dev/mali*",
)

_opening = threading.RLock()
_opened: dict[str, Device] = {}
_disqualified: set[str] = set()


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


def device_name(name: str, index: int) -> str:
    return f"{name}:{index}" if index else name


def disqualify(device: str) -> None:
    """It has given wrong results, so from now on it is used only where it is named."""
    _disqualified.add(device)


def sound_gpus() -> list[str]:
    return [device for device in real_gpus() if device not in _disqualified]


@functools.cache
def real_gpus() -> list[str]:
    """The real GPUs of one platform only, so that none is listed twice."""
    if sys.platform == "linux" and not any(map(glob.glob, _DEVICE_FILES)):
        return []
    found: list[str] = []
    for name in GPUS:
        real = {at: each for at, each in enumerate(survey(name).adapters) if each.is_real}
        if any(each.is_discrete for each in real.values()):
            return [device_name(name, at) for at in real]
        found = found or [device_name(name, at) for at in real]
    return found


def shrink_pools() -> None:
    for device in _opened.values():
        device.shrink()


def open_device(device: str) -> Device:
    """The open device with this canonical name."""
    name, _, index = device.partition(":")
    if device not in _opened:
        require_unforked(device, survey(name).process)
        with _opening:
            if device not in _opened:
                _opened[device] = Device(device, _platform(name).open_driver(int(index or 0)))
    return _opened[device]
