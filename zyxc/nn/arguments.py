"""Checks on the arguments of layers and optimizers, made when they are built."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from zyxc.errors import DTypeError, SettingError, ShapeError

Sizes: TypeAlias = int | Sequence[int]


def require_sizes(owner: object, least: int = 1, **sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise DTypeError(f"{_name(owner)}: {name} must be an integer, got {size!r}")
        if int(size) < least:
            raise ShapeError(f"{_name(owner)}: {name} must be at least {least}, got {size}")


def require_multiple(owner: object, **two_sizes: int) -> None:
    (whole_name, whole), (part_name, part) = two_sizes.items()
    if whole % part:
        raise ShapeError(
            f"{_name(owner)}: {whole_name} must be a multiple of {part_name}, "
            f"got {whole} and {part}"
        )


def require_between(owner: object, low: float, high: float = math.inf, **values: Any) -> None:
    """Each value is a finite number from `low` to `high`, both included."""
    for name, value in values.items():
        if not isinstance(value, numbers.Real):
            raise DTypeError(f"{_name(owner)}: {name} must be a number, got {value!r}")
        if not (low <= float(value) <= high and math.isfinite(value)):
            rule = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
            raise SettingError(f"{_name(owner)}: {name} must be {rule}, got {value}")


def require_choice(owner: object, choices: Collection[Any], **values: Any) -> None:
    for name, value in values.items():
        if value not in tuple(choices):
            allowed = " or ".join(map(repr, choices))
            raise SettingError(f"{_name(owner)}: {name} must be {allowed}, got {value!r}")


def per_axis(owner: object, axes: int, least: int = 1, **one: Sizes) -> tuple[int, ...]:
    """One size for each of `axes` axes, from a size for all or a size for each."""
    ((name, given),) = one.items()
    sizes = tuple(given) if isinstance(given, Sequence) else (given,) * axes
    if len(sizes) != axes:
        raise ShapeError(f"{_name(owner)}: {name} must be one integer or {axes}, got {given!r}")
    for size in sizes:
        require_sizes(owner, least, **{name: size})
    return tuple(map(int, sizes))


def _name(owner: object) -> str:
    return owner if isinstance(owner, str) else type(owner).__name__
