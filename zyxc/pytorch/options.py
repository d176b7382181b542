"""The `mode` and `options` of `torch.compile`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from zyxc import settings
from zyxc.backends.devices import HOST
from zyxc.errors import SettingError

# Seconds of search for each plan. None is the default of `freeze`.
_MODES = {
    "default": None,
    "reduce-overhead": None,
    "max-autotune": 60.0,
    "max-autotune-no-cudagraphs": 60.0,
}


@dataclasses.dataclass(frozen=True)
class CompileOptions:
    """All but `freezing` are arguments of `Tape.freeze`, for every plan of one function."""

    device: str | None = None
    tune: float | None = None
    disable: Iterable[str] = ()
    precision: str | None = None
    math: str | None = None
    memory: int | None = None
    freezing: bool = False

    @classmethod
    def of(cls, mode: str, options: Mapping[str, Any]) -> CompileOptions:
        if mode not in _MODES:
            raise SettingError(f"torch.compile got mode={mode!r}; zyxc has {', '.join(_MODES)}")
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [repr(name) for name in options if name not in known]:
            raise SettingError(
                f"torch.compile got the options {', '.join(unknown)}; zyxc has {', '.join(known)}"
            )
        fields: dict[str, Any] = {"tune": _MODES[mode], **options}
        return cls(**fields)

    def for_freeze(self, gpu: str | None) -> dict[str, Any]:
        """For tensors on no `gpu`, one that nobody asked for would copy each on every call."""
        device = self.device or gpu or (None if settings.current().backend else HOST)
        return {
            "device": device,
            "tune": self.tune,
            "disable": self.disable,
            "precision": self.precision,
            "math": self.math,
            "memory": self.memory,
        }
