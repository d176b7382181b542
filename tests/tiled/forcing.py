"""Tiled kernels for programs that are too small to be worth one, and finding them in a plan."""

import contextlib
from unittest import mock

from zyxc.kernel.tiled import template
from zyxc.plan.cache.store import PlanStore
from zyxc.plan.extract import costs
from zyxc.rewrites.rules import tiling


@contextlib.contextmanager
def small_tiles(rows):
    """The rule fires at any size, and a block has a multiple of `rows`."""
    thresholds = ("_MIN_BYTES", "_MIN_EXPANDED_BYTES", "_UNCACHED_BYTES")
    with (
        mock.patch.multiple(tiling, **dict.fromkeys(thresholds, 16)),
        mock.patch.multiple(
            template,
            _ROWS=tuple(rows * each for each in (1, 2, 3, 4, 8)),
            _MAX_SHARED_TILE_BYTES=256 * rows,
        ),
    ):
        yield


@contextlib.contextmanager
def forced(**schedule):
    """Tiled candidates win, under their default schedule with these changes."""
    look_up = costs.Costs._look_up

    def changed(self, kernel):
        cost = look_up(self, kernel)
        if schedule and kernel.fused_op.is_tiled:
            return cost._replace(schedule=kernel.canonicalize(cost.schedule | schedule))
        return cost

    with (
        small_tiles(16),
        mock.patch.object(costs, "_credit_for_memory", lambda x: 1e-3 if x.is_tiled else 1),
        mock.patch.object(costs.Costs, "_look_up", changed),
        mock.patch.multiple(PlanStore, read=lambda _: None, write=lambda *_: None),
    ):
        yield


def tiled(kernels):
    return [each for each in kernels if "side" in each.schedule]


def skips(kernel):
    return "attempt" in kernel.source
