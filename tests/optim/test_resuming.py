import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zyxc
from tests.optim.training import Run
from zyxc import Tensor, optim


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Checkpoints of one unbroken run, after 0, 5 and 10 steps."""
    folder, run = tmp_path_factory.mktemp("checkpoints"), Run()
    run.save(folder / "0")
    run.freeze()
    for name in ("5", "10"):
        run.train(5)
        run.save(folder / name)
    assert bits(folder / "5") != bits(folder / "10")
    return folder


def bits(path):
    """Not of the whole file, whose metadata comes in any order."""
    return {name: x.numpy().tobytes() for name, x in zyxc.load_weights(path).items()}


def test_a_new_process_continues_with_the_same_bits(folder, tmp_path):
    command = [sys.executable, "-m", "tests.optim.training", folder / "5", tmp_path / "resumed"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    assert bits(tmp_path / "resumed") == bits(folder / "10")


@pytest.mark.parametrize(("start", "steps_before"), [(5, 0), (5, 2), (0, 2)])
def test_loading_reaches_a_tape_that_is_already_frozen(folder, tmp_path, start, steps_before):
    run = Run()
    run.freeze()
    run.train(steps_before)
    run.load(folder / str(start))
    run.train(10 - start)
    run.save(tmp_path / "resumed")
    assert bits(tmp_path / "resumed") == bits(folder / "10")


def test_state_loaded_before_any_update_is_saved_again(folder, tmp_path):
    run = Run()
    run.load(folder / "5")
    run.save(tmp_path / "again")
    assert bits(tmp_path / "again") == bits(folder / "5")


def stepped(optimizer, *shapes):
    parameters = [Tensor.zeros(shape) for shape in shapes]
    optimizer.update(parameters, [Tensor.ones(shape) for shape in shapes])
    return optimizer


def contents(state):
    return {name: tensor.tolist() for name, tensor in state.items()}


def test_a_snapshot_stays_as_it_was():
    weight, optimizer = Tensor([1.0]), optim.Adam(betas=(0.5, 0.5))
    with zyxc.Tape() as tape:
        optimizer.update([weight], [Tensor([1.0])])
        step = tape.freeze([])
    step.replay()
    state = optimizer.state_dict()
    step.replay()
    assert (state["state.0.step"].item(), state["state.0.exp_avg"].item()) == (1, 0.5)


def test_an_unused_optimizer_takes_the_saved_options():
    saved, optimizer = stepped(optim.SGD(0.3, momentum=0.5), (1,)), optim.SGD()
    optimizer.load_state_dict(saved.state_dict())
    weight = Tensor([0.0])
    optimizer.update([weight], [Tensor([1.0])])
    assert (optimizer.momentum, weight.item()) == (0.5, pytest.approx(-0.45))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"state.1.exp_avg": None}, zyxc.FormatError, "missing keys 'state.1.exp_avg'"),
        ({"state.2.exp_avg": 1.0}, zyxc.FormatError, "unexpected keys 'state.2.exp_avg'"),
        ({"param_groups.0.eps": None}, zyxc.FormatError, "missing keys 'param_groups.0.eps'"),
        ({"param_groups.0.eps": 0.5}, ValueError, "eps was saved as 0.5"),
        ({"param_groups.0.learning_rate": -1.0}, ValueError, "learning_rate must be"),
        ({"group_of_parameter": [0, 1]}, zyxc.FormatError, "numbered 0 to 0"),
        ({"state.1.exp_avg": np.ones(4)}, zyxc.ShapeError, r"state.1.exp_avg has shape \(4,\)"),
    ],
)
def test_a_failed_load_changes_nothing(change, error, words):
    optimizer = stepped(optim.Adam(0.5), (2,), (3,))
    before = contents(optimizer.state_dict())
    state = stepped(optim.Adam(0.25), (2,), (3,)).state_dict() | {"state.0.step": 7} | change
    with pytest.raises(error, match=words):
        optimizer.load_state_dict({key: value for key, value in state.items() if value is not None})
    assert contents(optimizer.state_dict()) == before


def test_state_for_another_model_is_refused_at_the_first_update():
    optimizer, weight = optim.Adam(), Tensor([1.0])
    optimizer.load_state_dict(stepped(optim.Adam(), (2,)).state_dict())
    with pytest.raises(zyxc.ShapeError, match=r"state.0.exp_avg has shape \(2,\)"):
        optimizer.update([weight], [weight])
    assert weight.item() == 1
