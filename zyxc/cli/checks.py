"""Options that several commands have, and checks on their values."""

import math
from typing import Annotated

from typer import BadParameter, Option

from zyxc.settings import MATH_MODES


def positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise BadParameter(f"{value} is not a positive number.")
    return value


def _math_mode(mode: str | None) -> str | None:
    if mode is not None and mode not in MATH_MODES:
        raise BadParameter(f"{mode!r} is neither strict nor fast.")
    return mode


Math = Annotated[
    str | None,
    Option(
        metavar="strict|fast",
        callback=_math_mode,
        help="Fast allows rewrites that may lose accuracy.",
        show_default="what the target or ZYXC_MATH asks for, else strict",
    ),
]
