"""Checks on the values of options that several commands have."""

import math

from typer import BadParameter


def positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise BadParameter(f"{value} is not a positive number.")
    return value
