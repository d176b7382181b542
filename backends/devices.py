"""Naming and finding devices."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from zyxc import settings
from zyxc.backends.c.backend import CBackend
from zyxc.backends.gpu import platforms
from zyxc.backends.gpu.backend import GpuBackend
from zyxc.backends.gpu.memory import DeviceArray
from zyxc.backends.protocol import Backend
from zyxc.errors import BackendError
from zyxc.graph.host.memory import Contents
from zyxc.settings import Debug, Settings

if TYPE_CHECKING:
    from zyxc.backends.cuda.interop import SharedGpu

HOST = "c"
ON_HOST = (HOST, "reference")
AUTO = "auto"  # as the device of a freeze: the planner chooses
BACKENDS = ("c", *platforms.PLATFORMS, "reference")


def canonical_device(device: str | None) -> str:
    """The canonical name of `device`, or of the default for None. Raises if it is unavailable."""
    given = device or settings.current().backend or next(iter(platforms.sound_gpus()), "c")
    name, _, index = str(given).strip().lower().partition(":")
    name = "c" if name == "cpu" else name
    if name in ON_HOST and index in ("", "0"):
        return name
    if name in platforms.PLATFORMS and (not index or (index.isdecimal() and len(index) < 4)):
        adapters, obstacle, _ = platforms.survey(name)
        if int(index or 0) < len(adapters):
            return platforms.device_name(name, int(index or 0))
        listed = ", ".join(f"{name}:{at} ({each.description})" for at, each in enumerate(adapters))
        problem = f"which is not available: {obstacle or f'use one of {listed}'}"
    else:
        problem = f"which is no device; use {', '.join(BACKENDS[:-1])} or {BACKENDS[-1]}"
    origin = "device" if device else settings.origins()["backend"]
    raise BackendError(f"{origin} is {given!r}, {problem}")


def canonical_or_auto(device: str | None) -> str:
    return AUTO if str(device).strip().lower() == AUTO else canonical_device(device)


def devices_of(backend: str) -> list[str]:
    """The devices of `backend` on this machine, real or emulated."""
    if backend not in platforms.PLATFORMS:
        return [backend] if backend in ON_HOST else []
    count = len(platforms.survey(backend).adapters)
    return [platforms.device_name(backend, index) for index in range(count)]


def devices_for_auto() -> list[str]:
    """The host, the real GPUs, and an emulated one if the settings name it."""
    named = canonical_device(None)
    return list(dict.fromkeys([HOST, *platforms.sound_gpus(), HOST if named in ON_HOST else named]))


@functools.lru_cache(maxsize=8)
def backend_for(device: str, given: Settings) -> Backend | None:
    """The backend of a canonical device, or None if programs are to be interpreted.

    Raises MissingCompiler if the device needs a compiler that this machine does not have.
    """
    if device == "reference":
        return None
    backend = CBackend(given) if device == "c" else GpuBackend(platforms.open_device(device), given)
    given.trace(Debug.DEVICES, lambda: f"zyxc: device {device} is {backend.description}")
    return backend


def shared_gpu(device: int | str) -> SharedGpu:
    """A CUDA device, by CUDA's number or by name, to share memory with another framework."""
    canonical_device("cuda")
    from zyxc.backends.cuda import interop

    return interop.named(device) if isinstance(device, str) else interop.numbered(device)


def is_on_gpu(contents: Contents, gpu: str) -> bool:
    return isinstance(contents, DeviceArray) and contents.device.name == gpu


def copy_to_gpu(contents: Contents, gpu: str) -> Contents:
    return platforms.open_device(gpu).copied(contents)
