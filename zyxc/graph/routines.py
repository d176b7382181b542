"""Steps that run on the host through NumPy, because no loop nest expresses them well.

A routine takes its input arrays and then its integer parameters, and returns one array. It reports
bad values in its result, for a check to raise on, and never raises itself.
"""

from collections.abc import Callable

import numpy as np

from zyxc.graph.dtypes import Array


def _argsort(values: Array, axis: int) -> Array:
    return np.argsort(values, axis=axis, kind="stable")


ROUTINES: dict[str, Callable[..., Array]] = {"argsort": _argsort}
