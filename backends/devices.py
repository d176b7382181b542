"""Naming and finding devices."""

from zyxc import settings
from zyxc.errors import BackendError

BACKENDS = ("c", "reference")


def canonical_device(device: str | None) -> str:
    """The one spelling of `device`, or of the default device for None."""
    given = device or settings.current().backend or "c"
    name, _, index = str(given).strip().lower().partition(":")
    name = "c" if name == "cpu" else name
    if name not in BACKENDS or index not in ("", "0"):
        origin = "device" if device else "ZYXC_BACKEND"
        raise BackendError(
            f"{origin} is {given!r}, which is no device; use {' or '.join(BACKENDS)}"
        )
    return name
