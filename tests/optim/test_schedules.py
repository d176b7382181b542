import pytest
import torch

import zyxc
from zyxc import Tensor, optim
from zyxc.optim import lr_scheduler


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("StepLR", (3, 0.5)),
        ("MultiStepLR", ([5, 2, 5], 0.5)),
        ("ExponentialLR", (0.9,)),
        ("LinearLR", (0.25, 0.75, 4)),
        ("CosineAnnealingLR", (7, 0.01)),
        ("LambdaLR", (lambda step: 1 / (1 + step),)),
    ],
)
def test_schedule_follows_pytorch(name, args):
    optimizer = optim.SGD(0.1, param_groups=[{"params": [], "learning_rate": 0.4}])
    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in (0.4, 0.1)]
    ours = getattr(lr_scheduler, name)(optimizer, *args)
    theirs = getattr(torch.optim.lr_scheduler, name)(torch.optim.SGD(groups), *args)
    for _ in range(12):
        assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr())
        ours.step()
        theirs.step()


def test_a_schedule_needs_no_new_freeze():
    weight, optimizer, moves = Tensor(0.0), optim.SGD(1.0), []
    schedule = lr_scheduler.WarmupCosineLR(optimizer, 2, 4, eta_min=0.5)
    with zyxc.Tape() as tape:
        optimizer.update([weight], [Tensor(-1.0)])
        step = tape.freeze([])
    for _ in range(6):
        step.replay()
        schedule.step()
        moves.append(weight.item() - sum(moves))
    assert moves == [0.5, 1, 1, 0.75, 0.5, 0.5]


def test_stepping_while_recording_is_refused():
    schedule = lr_scheduler.ExponentialLR(optim.SGD(1.0), 0.5)
    with pytest.raises(zyxc.TapeError, match="step it outside"):
        zyxc.jit(schedule.step)()
    with zyxc.Tape(), pytest.raises(zyxc.TapeError, match="ExponentialLR"):
        schedule.step()
    assert (schedule.last_epoch, schedule.get_last_lr()) == (0, [1])


def test_a_bad_rate_changes_nothing():
    schedule = lr_scheduler.LambdaLR(optim.SGD(1.0), lambda step: 1 - 2 * step)
    with pytest.raises(ValueError, match="LambdaLR: learning_rate"):
        schedule.step()
    assert (schedule.last_epoch, schedule.get_last_lr()) == (0, [1])
