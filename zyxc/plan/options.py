"""Everything that decides how a program is planned, in one value."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from zyxc import settings
from zyxc.backends.devices import canonical_or_auto
from zyxc.errors import SettingError
from zyxc.graph.dtypes import DType
from zyxc.settings import Settings

_PRECISIONS = {None: None, "bf16": DType.BF16, "f16": DType.F16}


@dataclass(frozen=True)
class Options:
    device: str
    tune: float | None  # seconds of search; None for a short one that stops by itself
    disable: frozenset[str]
    settings: Settings
    is_eager: bool = False  # The program is whatever happened to be pending, and no tape.
    is_offline: bool = False  # `tune` counts on top of the searches that are on record.
    precision: DType | None = None  # what a tape rounds its products' operands to before planning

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
        if not isinstance(precision, str | None) or precision not in _PRECISIONS:
            raise SettingError(
                f'precision is {precision!r}; give "bf16" or "f16", or None for full precision. '
                "For INT8, use zyxc.quantize"
            )
        names = frozenset([disable] if isinstance(disable, str) else disable)
        return cls(
            canonical_or_auto(device), budget, names, current, precision=_PRECISIONS[precision]
        )
