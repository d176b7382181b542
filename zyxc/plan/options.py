"""Everything that decides how a program is planned, in one value."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

from zyxc import settings
from zyxc.backends.devices import canonical_or_auto
from zyxc.errors import SettingError
from zyxc.graph.dtypes import DType
from zyxc.kernel.generator import Allowed
from zyxc.settings import Settings

_PRECISIONS = {None: None, "bf16": DType.BF16, "f16": DType.F16}


@dataclass(frozen=True)
class Options:
    device: str
    tune: float | None  # seconds of search; None for a short one that stops by itself
    disable: frozenset[str]
    settings: Settings
    is_eager: bool = False  # The program is pending eager work, not a tape.
    is_offline: bool = False  # `tune` is extra time, added to that of recorded searches.
    precision: DType | None = None  # the dtype that a tape rounds matmul operands to
    math: str = "strict"  # "fast" also allows the rules that are only true of real numbers
    memory: int | None = None  # the most that the plan's `peak_bytes` may be

    @property
    def allowed(self) -> Allowed:
        is_fast = self.math == "fast"
        # x86's BF16 dot product flushes subnormals to zero.
        may_flush_bf16 = is_fast or self.precision is DType.BF16
        return Allowed(self.disable, is_fast, self.precision is not None, may_flush_bf16)

    @classmethod
    def resolve(
        cls,
        *,
        device: str | None = None,
        tune: float | None = None,
        disable: Iterable[str] = (),
        precision: str | None = None,
        math: str | None = None,
        memory: float | None = None,
    ) -> Options:
        """Validate the arguments of `freeze`, and take those that are missing from the settings."""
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
        if math is not None and math not in settings.MATH_MODES:
            raise SettingError(f'math is {math!r}; give "strict" or "fast"')
        names = frozenset([disable] if isinstance(disable, str) else disable)
        return cls(
            canonical_or_auto(device),
            budget,
            names,
            current,
            precision=_PRECISIONS[precision],
            math=math or current.math,
            memory=None if memory is None else _byte_count(memory),
        )


def _byte_count(memory: object) -> int:
    if isinstance(memory, bool) or not (isinstance(memory, Real) and 0 <= float(memory) < 2**63):
        raise SettingError(f"memory is {memory!r}; give a number of bytes, such as 512 * 2**20")
    return int(float(memory))
