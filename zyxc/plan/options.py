"""Everything that decides how a program is planned, in one value."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from zyxc import settings
from zyxc.backends.devices import canonical_device
from zyxc.errors import SettingError
from zyxc.settings import Settings


@dataclass(frozen=True)
class Options:
    device: str
    tune: float | None  # seconds of search; None for a short one that stops by itself
    disable: frozenset[str]
    settings: Settings
    is_eager: bool = False  # The program is whatever happened to be pending, and no tape.
    is_offline: bool = False  # `tune` counts on top of the searches that are on record.

    @classmethod
    def resolve(
        cls,
        *,
        device: str | None = None,
        tune: float | None = None,
        disable: Iterable[str] = (),
        precision: str | None = None,
    ) -> Options:
        """The arguments of `freeze`, checked, with the settings filling in what they leave out."""
        current = settings.current()
        try:
            budget = current.tune if tune is None else settings.seconds(tune)
        except ValueError:
            raise SettingError(f"tune is {tune!r}; give a number of seconds, 0 or more") from None
        if precision is not None:
            raise SettingError(
                f"precision is {precision!r}, but this version has no mixed precision; leave it "
                "out, or cast tensors with .to(DType.BF16)"
            )
        names = frozenset([disable] if isinstance(disable, str) else disable)
        return cls(canonical_device(device), budget, names, current)
