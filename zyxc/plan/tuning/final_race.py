"""The race of whole plans that ends a search."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from zyxc.graph.dtypes import Array
from zyxc.plan.tuning.finalists import Finalist
from zyxc.tune.measure.timing import Ratio


class Timed(NamedTuple):
    finalist: Finalist
    seconds: float


def timed(finalists: Sequence[Finalist], samples: Sequence[Array | None]) -> list[Timed]:
    """Those that ran. The others' times follow from the first's, so that drift cancels."""
    ran = [(each, own) for each, own in zip(finalists, samples, strict=True) if own is not None]
    quiet = float(np.quantile(ran[0][1], 0.25)) if ran else 0.0
    return [Timed(each, quiet * Ratio.of(own, ran[0][1]).median) for each, own in ran]


def winner(
    finalists: Sequence[Finalist],
    samples: Sequence[Array | None],
    weight: Callable[[Finalist], float],
) -> Finalist | None:
    """The first that ran, unless another is faster beyond the noise, and worth its memory."""
    ran = [(each, own) for each, own in zip(finalists, samples, strict=True) if own is not None]
    ratios = [(each, Ratio.of(own, ran[0][1])) for each, own in ran]
    eligible = ratios[:1] + [(each, ratio) for each, ratio in ratios[1:] if ratio.is_clear_win]
    best = min(eligible, key=lambda pair: pair[1].median * weight(pair[0]), default=None)
    return best[0] if best else None
