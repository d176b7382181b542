"""Freezing a tape under a random plan, by the planner's own path but for what things cost."""

import contextlib
import dataclasses
import functools
import itertools
import random
from unittest import mock

from tests.kernel.fused_ops import random_schedule
from tests.tiled.forcing import small_tiles
from zyxc.kernel.lower.layout import choose_layouts
from zyxc.plan import placement, search
from zyxc.plan.cache.store import PlanStore
from zyxc.plan.extract.costs import Cost, Costs
from zyxc.plan.fusion import values
from zyxc.plan.hooks import intercepting
from zyxc.plan.subprograms import repeats
from zyxc.rewrites.patterns import blas
from zyxc.tune.tunable import Generated

_DEFAULT_SHARE = 0.2  # of kernels, which run under one of their template's default schedules
_USUAL_LENGTH, _DRAWS = 2000, 4
_KERNEL_SECONDS = 1e-5
_PATTERN_SECONDS = _COPY_SECONDS = 1e-6  # Less, since they seldom get a chance.
_SMALLEST_FOR_BLAS = 64  # multiply-adds; the real threshold is beyond every program here


class _RandomCosts(Costs):
    """Any candidate may win. Only those that do are lowered, and get a schedule."""

    def __init__(self, seeds, tuner):
        super().__init__(tuner)
        self._seed, self._scheduled = next(seeds), set()

    def _look_up(self, kernel):
        is_usual = isinstance(kernel, Generated) and not kernel.fused_op.is_tiled
        usual = _KERNEL_SECONDS if is_usual else _PATTERN_SECONDS
        return Cost({}, usual * self._chance(kernel).lognormvariate(0, 1.5), measured=False)

    def routine(self, kernel):
        if kernel not in self._scheduled:
            self._scheduled.add(kernel)
            self._known[kernel] = self.of(kernel)._replace(schedule=self._schedule(kernel))
        return super().routine(kernel)

    def _schedule(self, kernel):
        """Any legal one, but the longer its code, the less often: compiling takes most time."""
        chance, lengths = self._chance(kernel), []
        for _ in range(_DRAWS):
            is_default = chance.random() < _DEFAULT_SHARE
            drawn = (
                chance.choice(kernel.default_schedules)
                if is_default
                else random_schedule(kernel, chance)
            )
            length = sum(len(code.source) for code in kernel.routine(drawn).codes)
            if kernel.fused_op.is_tiled or chance.random() * length < _USUAL_LENGTH:
                return drawn
            lengths.append((length, drawn))
        return min(lengths, key=lambda pair: pair[0])[1]

    def _chance(self, kernel):
        return random.Random(f"{self._seed} {kernel.key}")


class _Unloaded:
    """A runner that loads at its first use, so that many plans can be compiled together."""

    def __init__(self, load):
        self.load = functools.cache(load)

    def __getattr__(self, name):
        return getattr(self.load(), name)


def _for_short_vectors(nodes, row_major, pinned, lanes=1):
    """So that the small axes of these programs get a second layout too."""
    return choose_layouts(nodes, row_major, pinned, min(lanes, 3))


def outlining(smallest):
    """Every repeated block of `smallest` instructions is planned once, whether or not that pays."""
    if not smallest:
        return contextlib.nullcontext()
    return mock.patch.object(repeats, "_is_worthwhile", lambda _, block: len(block) >= smallest)


def tiling(rows):
    return small_tiles(rows) if rows else contextlib.nullcontext()


@contextlib.contextmanager
def planning(seed, devices=("c",)):
    """Seed 0 keeps the cost model. No stored plan is used, since it may be another seed's.

    `devices` are those that `device="auto"` chooses among.
    """

    def unloaded(planner, program, options):
        plan = planner(program, options)
        return dataclasses.replace(plan, runner=functools.partial(_Unloaded, plan.runner))

    # Each device takes its own, or a kernel would cost the same on all and no plan would span them.
    seeds = itertools.count(seed, step=1000)
    costs = functools.partial(_RandomCosts, seeds) if seed else Costs
    with (
        intercepting(unloaded),
        mock.patch.object(search, "Costs", costs),
        mock.patch.object(placement, "Costs", costs),
        mock.patch.object(
            placement.copies, "copy_seconds", lambda a, b, _: _COPY_SECONDS * (a != b)
        ),
        mock.patch("zyxc.plan.devices.devices_for_auto", lambda: list(devices)),
        mock.patch.object(values, "choose_layouts", _for_short_vectors),
        mock.patch.object(blas, "_MIN_MULTIPLY_ADDS", _SMALLEST_FOR_BLAS),
        mock.patch.multiple(PlanStore, read=lambda _: None, write=lambda *_: None),
    ):
        yield
