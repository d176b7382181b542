"""Ctrl-C at each moment of a replay in turn."""

import itertools
import signal
import sys
import threading

import numpy as np
import pytest

import zyxc
from tests.load.steps import distinct
from zyxc import Tape, Tensor, interrupts, optim
from zyxc.tensor.tracing.recording import thread


@pytest.fixture(autouse=True)
def pythons_own_handler():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupted(action, moment, number=signal.SIGINT):
    """Whether `action` lasted until its call or return number `moment`, where it gets a signal."""
    events = itertools.count()

    def watch(frame, event, _):
        is_own = frame.f_globals.get("__name__", "").startswith("zyxc")
        if is_own and event != "c_call" and next(events) == moment:
            signal.raise_signal(number)

    sys.setprofile(watch)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(events) <= moment, "the signal was lost"
    return False


def moments(action, **options):
    """Yields after each interrupted attempt, until one ends first."""
    action()
    for moment in itertools.count():
        if not interrupted(action, moment, **options):
            assert moment > 10
            return
        yield moment


def plain(a, b):
    a.assign(a + 1)
    b.assign(b + 1)


def with_host_routines(a, b):
    a.assign(a + 1)
    b.assign(b.sort()[0] + zyxc.linalg.det(Tensor.eye(2) + a[0] * 0))


@pytest.mark.parametrize("body", [plain, with_host_routines])
def test_state_advances_by_whole_steps(backend, body):
    a, b = Tensor.zeros(3), Tensor.zeros(5)
    with Tape() as tape:
        body(a, b)
        step = tape.freeze([])
    for _ in moments(lambda: step.replay([])):
        (count,) = distinct(a, b)
        step.replay([])
        assert distinct(a, b) == {count + 1}


def test_inputs_that_are_assigned_advance_with_the_state(backend):
    a, b, c = Tensor.zeros(3), Tensor.zeros(5), Tensor.zeros(2)
    with Tape() as tape:
        with_host_routines(a, b)
        c.assign(c + 1)
        step = tape.freeze([], inputs=[b, c])
    assert all(len(distinct(a, b, c)) == 1 for _ in moments(lambda: step.replay([b, c])))


def test_so_do_the_arguments_of_a_function_under_jit(backend):
    a, b, step = Tensor.zeros(3), Tensor.zeros(5), zyxc.jit(plain)
    assert all(len(distinct(a, b)) == 1 for _ in moments(lambda: step(a, b)))


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_so_does_a_loop_that_realizes_a_new_tape_each_step(backend):
    a, b, optimizer = Tensor.zeros(3), Tensor.zeros(5), optim.SGD(1.0)

    ones, tapes = Tensor(-np.ones(5, np.float32)), []

    def step():
        tapes.append(Tape())  # Python drops an interrupt that comes during `__del__`.
        with tapes[-1] as tape:
            a.assign(a + 1)
            optimizer.update([b], [ones])
            tape.realize()

    for _ in moments(step):
        tapes.clear()
        assert not thread.open and len(distinct(a, b)) == 1


def test_so_does_an_update_outside_a_tape():
    a, b, optimizer = Tensor.zeros(3), Tensor.zeros(5), optim.SGD(1.0)
    ones = [Tensor.ones(3), Tensor.ones(5)]
    assert all(len(distinct(a, b)) == 1 for _ in moments(lambda: optimizer.update([a, b], ones)))


def test_a_step_that_was_copying_its_state_still_advances_it():
    a, b, snapshots = Tensor.zeros(3), Tensor.zeros(5), []
    with Tape() as tape:
        plain(a, b)
        step = tape.freeze([])

    def action():
        snapshots[:] = a.detach(), b.detach()
        step.replay([])

    for _ in moments(action):
        snapshots.clear()
        (count,) = distinct(a, b)
        step.replay([])
        assert distinct(a, b) == {count + 1}


def test_a_step_that_was_taking_a_new_setting_reads_the_current_one():
    scale, old, new = (Tensor(np.full(3, value, np.float32)) for value in (1, 1, 2))
    with Tape() as tape:
        step = tape.freeze([scale.sum()])

    def action():
        scale.assign(new)
        step.replay([])

    for _ in moments(action):
        scale.assign(old)
        assert step.replay([])[0].item() == 3


def test_other_handlers_wait_too_and_are_put_back():
    a, b, step = Tensor.zeros(3), Tensor.zeros(5), zyxc.jit(plain)

    def stop(*_):
        assert len(distinct(a, b)) == 1
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, stop)
    try:
        step(a, b)
        assert signal.getsignal(signal.SIGTERM) is stop
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert list(moments(lambda: step(a, b), number=signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_wait_that_may_never_end_lets_signals_through():
    def wait():
        signal.raise_signal(signal.SIGINT)
        other = threading.Thread(target=interrupts.deliver)
        other.start()
        other.join()
        reached.append("the wait")
        interrupts.deliver()
        reached.append("its end")

    reached = []
    with pytest.raises(KeyboardInterrupt):
        interrupts.uninterrupted(wait)
    assert reached == ["the wait"]
