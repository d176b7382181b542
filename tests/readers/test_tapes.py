"""Saved tapes whose checksum is right and whose contents are not."""

import json
import math

import numpy as np
import pytest
import safetensors
from hypothesis import example, given
from hypothesis import strategies as st

import zyxc
from tests.io.tape_files import SAMPLES, rewritten
from tests.readers.damage import bounded, damaged_bytes, damaged_json, fuzzing
from zyxc import FormatError
from zyxc.graph.checks import ERRORS
from zyxc.graph.sizes.symbols import most, value_of
from zyxc.tensor.tracing import tapefile

pytestmark = pytest.mark.filterwarnings("ignore::zyxc.ZyxcWarning")
every_sample = pytest.mark.parametrize("sample", sorted(p.name for p in SAMPLES.glob("*.zyxc")))

ADAM = (SAMPLES / "adam_2.zyxc").read_bytes()


def description_in(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["tape"])


def saved_with(description, source, path):
    def replace(tape, _):
        tape.clear()
        tape.update(description)

    return rewritten(source, path, replace)


def replayed(path, device):
    """The outputs, the kind of a failed check, or None if the tape is too large to try."""
    step, program = zyxc.load(path, device=device), tapefile.read(path).program
    if max(math.prod(map(most, each.shape)) for each in program.instructions) > 10**5:
        return None
    inputs = program.inputs[: program.input_count - len(program.updates) - len(program.invariant)]
    arrays = [np.ones(tuple(map(value_of, each.shape)), each.dtype.numpy) for each in inputs]
    try:
        outputs = step.replay(arrays)
    except tuple(ERRORS.values()) as error:
        assert any(str(error).startswith(c.failure.message.split("{}")[0]) for c in program.checks)
        return type(error)
    return [output.float().numpy() for output in outputs]


@every_sample
def test_an_undamaged_description_gives_the_same_tape(sample, tmp_path):
    path = saved_with(description_in(SAMPLES / sample), SAMPLES / sample, tmp_path / "step.zyxc")
    with bounded():
        outputs = replayed(path, "reference")
    assert outputs is not None
    np.testing.assert_equal(outputs, replayed(SAMPLES / sample, "reference"))


@every_sample
@fuzzing(40)
@given(st.data())
def test_any_description_is_refused_or_runs(sample, tmp_path, data):
    changed = data.draw(damaged_json(description_in(SAMPLES / sample)))
    path = saved_with(changed, SAMPLES / sample, tmp_path / "step.zyxc")
    with bounded(FormatError):
        replayed(path, "reference")


@fuzzing(60)
@given(damaged_bytes(ADAM))
@example(ADAM)
def test_damaged_bytes_never_give_another_tape(tmp_path, contents):
    (path := tmp_path / "step.zyxc").write_bytes(contents)
    with bounded() if contents == ADAM else bounded(FormatError):
        assert zyxc.load(path, device="reference").replay([[1.0]])[0].item() == pytest.approx(0.8)


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """A tape whose records are for this machine, and so are used."""
    weight, x = zyxc.Tensor.arange(15.0).reshape(5, 3).realize(), zyxc.Tensor.ones(4, 5)
    path = tmp_path_factory.mktemp("planned") / "step.zyxc"
    with zyxc.Tape(x) as tape:
        tape.freeze([(x @ weight).relu().sum(0)], tune=1).save(path)
    assert len(description_in(path)["records"]) > 1
    return path


def test_undamaged_records_give_the_plan(planned, empty_cache, tmp_path):
    path = saved_with(description_in(planned), planned, tmp_path / "step.zyxc")
    assert zyxc.load(path).plan.measured
    assert replayed(path, "c")[0].tolist() == [120, 140, 160]


@fuzzing(12)
@given(st.data())
def test_no_plan_changes_what_a_tape_computes(planned, tmp_path_factory, monkeypatch, data):
    folder, description = tmp_path_factory.mktemp("cache"), description_in(planned)
    monkeypatch.setenv("ZYXC_CACHE", str(folder))
    description["records"] = data.draw(damaged_json(description["records"]))
    path = saved_with(description, planned, folder / "step.zyxc")
    with bounded(FormatError):
        assert replayed(path, "c")[0].tolist() == [120, 140, 160]
