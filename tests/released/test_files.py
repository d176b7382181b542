"""What users stored with each release opens whole. The files in the folders never change."""

import contextlib
import functools
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import zyxc
from tests.cli.running import outcome_of
from tests.export.programs import build, exported, run_on
from tests.released.program import IMAGES, LABELS, losses, training_step, untrained
from zyxc import settings
from zyxc.autotune_db import Store, Trial, exchange
from zyxc.backends.devices import backend_for
from zyxc.tune.tuner import Tuner

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/step.zyxc"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def next_losses(release):
    """Of the three steps after the files were stored, as the release computed them."""
    return pytest.approx(json.loads((release / "next_losses.json").read_text()), rel=1e-4)


def records_in(path):
    """Without the format's version."""
    return [json.loads(line) | {"format": None} for line in path.read_text().splitlines()]


@pytest.mark.parametrize("stored", ["tuning.sqlite", "records.jsonl"])
def test_every_tuning_record_is_kept(release, stored, empty_cache, tmp_path, capsys):
    db = functools.partial(outcome_of, capsys, "db")
    if stored == "tuning.sqlite":
        empty_cache.mkdir()
        shutil.copy(release / stored, empty_cache)
    else:
        assert db("merge", release / stored)[0] == 0
    for command in (["list"], ["prune"], ["export", tmp_path / "again.jsonl"]):
        assert db(*command)[::2] == (0, "")
    before, after = records_in(release / "records.jsonl"), records_in(tmp_path / "again.jsonl")
    assert {record["kind"] for record in before} == {"trial", "search"}
    for old, new in zip(before, after, strict=True):
        assert old.pop("outcome", {}).items() <= new.get("outcome", {}).items()
        assert old.items() <= new.items()


def test_a_stored_schedule_is_checked_and_timed_again(release, empty_cache, monkeypatch):
    monkeypatch.setenv("ZYXC_THREADS", "1")
    backend = backend_for("c", settings.current())
    earlier = [
        replace(record, device=replace(record.device, fingerprint=backend.fingerprint))
        for record in exchange.read(release / "records.jsonl")
    ]
    with contextlib.closing(Store(empty_cache)) as store:
        store.merge(earlier)
    kernels, best = {}, Tuner.best
    monkeypatch.setattr(Tuner, "best", lambda own, k: best(own, kernels.setdefault(k.key, k)))
    assert not any(kernel.measured for kernel in training_step(*untrained()).plan.kernels)

    known = [t for t in earlier if isinstance(t, Trial) and t.seconds and t.kernel.key in kernels]
    legal = [t for t in known if kernels[t.kernel.key].canonicalize(t.schedule) == t.schedule]
    fastest = min(legal, key=lambda trial: trial.seconds)
    with Tuner(backend, settings.current()) as tuner:
        tuner.measure([kernel := kernels[fastest.kernel.key]], math.inf)
        assert tuner.trials == 1 and tuner.best(kernel).schedule == fastest.schedule
    with contextlib.closing(Store(empty_cache)) as store:
        assert [t.origin for t in store.trials(kernel.key, backend.fingerprint) if t.code] == [
            "seed"
        ]


def test_a_saved_tape_carries_on(release, next_losses, empty_cache):
    assert losses(zyxc.load(release / "step.zyxc")) == next_losses
    with contextlib.closing(Store(empty_cache)) as store:
        plan = store.everything()
    assert len(plan) > 1 and all(each in exchange.read(release / "records.jsonl") for each in plan)


def test_a_checkpoint_carries_on(release, next_losses):
    path, (model, optimizer) = release / "checkpoint.safetensors", untrained()
    loaded, expected = zyxc.load_weights(path), safetensors.numpy.load_file(path)
    assert loaded.keys() == expected.keys() and loaded["epoch"].item() == 3
    for name, array in expected.items():
        np.testing.assert_array_equal(loaded[name].numpy(), array, strict=True)
    model.load_state_dict(zyxc.load_weights(path, prefix="model."))
    optimizer.load_state_dict(zyxc.load_weights(path, prefix="optimizer."))
    assert losses(training_step(model, optimizer)) == next_losses


def test_exported_weights_fit_a_new_export_of_the_same_tape(release, next_losses, tmp_path):
    build(folder := exported(zyxc.load(release / "step.zyxc"), tmp_path / "out"))
    result, (loss,) = run_on(folder, [IMAGES, LABELS], 1, weights=release / "model.weights")
    assert (result.returncode, result.stderr) == (0, "")
    assert np.fromfile(loss, np.float32) == pytest.approx(next_losses.expected[:1], rel=1e-4)
    assert (folder / "model.weights").read_bytes() == (release / "model.weights").read_bytes()
