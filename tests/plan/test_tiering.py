"""When eager work and realized tapes are compiled."""

import numpy as np
import pytest

from zyxc import Tape, Tensor, nn, optim
from zyxc.graph.interpreter import interpret
from zyxc.graph.program import Program
from zyxc.plan import hooks, planner, tiering
from zyxc.ranks import world


@pytest.fixture
def planned(monkeypatch):
    """The programs that are planned. The reference backend stands in for the compiler."""
    programs = []

    def plan_for(program, options):
        programs.append(program)
        return planner._reference_plan(program, options, "")

    monkeypatch.setattr(planner, "_runner_cache", planner._RunnerCache())
    monkeypatch.setattr(planner, "plan_for", plan_for)
    return programs


def large_work(rows, scale=2.0):
    x = Tensor(np.ones((rows, 256), np.float32))
    assert ((x @ x[:256]) * scale).mean().item() == 256 * scale


def realized(size):
    with Tape() as tape:
        assert tape.realize([Tensor(np.ones(size, np.float32)).sum()])[0].item() == size


def test_shapes_that_are_seen_once_are_not_compiled(planned):
    model, optimizer = nn.Linear(256, 256), optim.Adam(0.01)
    for rows in range(2000, 2004):
        large_work(rows)
        with Tape() as tape:
            loss = model(Tensor.randn(rows, 256)).square().mean()
            optimizer.update(model, tape.gradient(loss, model))
            tape.realize([loss])
    assert not planned


def test_work_is_compiled_once_it_has_cost_a_compile_whatever_its_scalars(planned, monkeypatch):
    monkeypatch.setattr(tiering, "_COMPILE_COST", 20_000_000)
    monkeypatch.setattr(tiering, "_COMPILE_COST_PER_OP", 0)
    counts = []
    for step in range(7):
        large_work(2000, step + 2.0)
        counts.append(len(planned))
    assert counts == [0, 0, 0, 0, 1, 1, 1]


def test_a_tape_is_compiled_the_third_time_in_a_row(planned):
    for size in (5, 5, 6, 5, 6, 5, 5):
        realized(size)
    assert not planned
    for size in (5, 6, 5):
        realized(size)
    assert len(planned) == 1


@pytest.mark.parametrize(
    "work",
    [
        lambda x: (x[:8192] @ x[:8192].T).softmax(-1).sum(),
        lambda x: x.reshape(128, -1).repeat(32, 1) @ x.reshape(-1, 128).repeat(1, 32),
    ],
    ids=["too large to store", "pays at once"],
)
def test_some_work_is_compiled_at_once(work):
    x = Tensor(np.zeros((1 << 16, 8), np.float32))
    program = Program.capture([x._node], [work(x)._node])
    assert tiering.Tiers().should_compile(program, planner.Options.resolve())


def test_commands_that_inspect_plans_see_every_tape(planned):
    with hooks.intercepting(lambda plan, *given: plan(*given)):
        realized(5)
    assert len(planned) == 1


def test_ranks_compile_at_once_so_that_they_round_alike(planned, monkeypatch):
    monkeypatch.setattr(world, "has_peers", lambda: True)
    large_work(2000)
    assert len(planned) == 1


def test_interpreted_results_share_no_memory():
    x = Tensor(np.ones((4, 4), np.float32))
    y = x + 1
    outputs = [x, x.reshape(16), y, y, y.reshape(16), (x + 2)[:1], (x + 3).T]
    given = np.ones((4, 4), np.float32)
    results = interpret(Program.capture([x._node], [each._node for each in outputs]), [given])
    for at, result in enumerate(results):
        assert result.flags.carray and (result.base is None or result.base.size == result.size)
        assert not any(np.shares_memory(result, other) for other in (given, *results[:at]))
