"""Naming and finding devices."""

import functools

from zyxc import settings
from zyxc.backends.c.backend import CBackend
from zyxc.backends.protocol import Backend
from zyxc.errors import BackendError
from zyxc.settings import Debug, Settings

BACKENDS = ("c", "reference")


def canonical_device(device: str | None) -> str:
    """The one spelling of `device`, or of the default device for None."""
    given = device or settings.current().backend or "c"
    name, _, index = str(given).strip().lower().partition(":")
    name = "c" if name == "cpu" else name
    if name not in BACKENDS or index not in ("", "0"):
        origin = "device" if device else settings.origins()["backend"]
        raise BackendError(
            f"{origin} is {given!r}, which is no device; use {' or '.join(BACKENDS)}"
        )
    return name


@functools.lru_cache(maxsize=8)
def backend_for(device: str, given: Settings) -> Backend | None:
    """The backend of a canonical device, or None if programs are to be interpreted.

    Raises MissingCompiler if the device needs a compiler that this machine does not have.
    """
    if device == "reference":
        return None
    backend = CBackend(given)
    given.trace(Debug.DEVICES, lambda: f"zyxc: device {device} is {backend.description}")
    return backend
