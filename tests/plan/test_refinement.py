"""What a search keeps: the winner of its last race, and nothing from a busy machine."""

import contextlib

import numpy as np
import pytest

import zyxc
from tests.plan.steps import frozen
from zyxc import settings
from zyxc.autotune_db import Search, Store, exchange
from zyxc.plan.extract import search_space
from zyxc.tune.measure.contention import Load
from zyxc.tune.measure.timing import Ratio
from zyxc.tune.tuner import Tuner

SHAPES = (40, 70), (70, 50), (50, 33)


def network(x, w, v):
    return ((x @ w).relu() @ v).softmax(1)


def records():
    with contextlib.closing(Store(settings.current().cache)) as store:
        return store.everything()


def sources(step):
    return [kernel.source for kernel in step.plan.kernels]


@pytest.mark.parametrize(("others", "is_untuned"), [([0.9, 1.1, 0.95], True), ([0.8] * 3, False)])
def test_a_winner_must_beat_the_untuned_plan_beyond_the_noise(
    others, is_untuned, empty_cache, monkeypatch, tmp_path
):
    """Every challenger seems a gain on its own. The outcome survives an export and a merge."""
    untuned = frozen(network, *SHAPES, tune=0)
    monkeypatch.setattr(Ratio, "cautious", 0.9)
    monkeypatch.setattr(
        Tuner, "race", lambda _, plans, __: [np.ones(3), *[np.array(others)] * len(plans[1:])]
    )
    tuned = frozen(network, *SHAPES, tune=3)
    assert tuned.plan.measured and (sources(tuned) == sources(untuned)) is is_untuned

    exchange.write(tmp_path / "records.jsonl", records())
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "elsewhere"))
    with contextlib.closing(Store(settings.current().cache)) as store:
        store.merge(exchange.read(tmp_path / "records.jsonl"))
    shipped = frozen(network, *SHAPES, tune=3)
    assert shipped.plan.trials == 0 and sources(shipped) == sources(tuned)


@pytest.mark.parametrize("tune", [None, 2])
def test_a_busy_machine_gets_the_untuned_plan_and_keeps_nothing(tune, empty_cache, monkeypatch):
    monkeypatch.delenv("ZYXC_BUSY")
    untuned = frozen(network, *SHAPES, tune=0)
    monkeypatch.delenv("ZYXC_TUNE")
    monkeypatch.setattr(Load, "is_contended", lambda *_: True)
    with pytest.warns(zyxc.ZyxcWarning, match="Other processes .* ZYXC_BUSY=keep"):
        busy = frozen(network, *SHAPES, tune=tune)
    assert sources(busy) == sources(untuned) and not busy.plan.measured and not records()
    assert "Other processes" in busy.explain()

    monkeypatch.setattr(Load, "is_contended", lambda *_: False)
    quiet = frozen(network, *SHAPES, tune=tune)
    assert quiet.plan.measured and any(isinstance(each, Search) for each in records())


def test_a_long_search_tries_strategies(empty_cache):
    frozen(network, *SHAPES, tune=12)
    assert "strategy" in {getattr(each, "origin", None) for each in records()}


def test_layouts_compete(monkeypatch, tmp_path):
    """Channels last, the vectors of an image of two channels would be mostly empty."""

    def modelled_seconds(cache):
        monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / cache))
        return frozen(blur_twice, (1, 2, 70, 70), (2, 1, 3, 3)).plan.seconds

    def blur_twice(x, w):
        return x.conv2d(w, groups=2).relu().conv2d(w, groups=2)

    with_choice = modelled_seconds("both")
    monkeypatch.setattr(search_space, "with_other_layouts", lambda _, __, candidates: candidates)
    assert with_choice < 0.8 * modelled_seconds("one")
