"""Replays from several threads at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zyxc
from tests.load.steps import WIDTH, counted, counting, distinct, filled, squaring
from zyxc import Tape, Tensor
from zyxc.tensor import eager

THREADS, TIMES = 4, 50


@pytest.fixture(autouse=True)
def restless(monkeypatch):
    """A pool with more threads than most machines that test have cores, and frequent switches."""
    monkeypatch.setenv("ZYXC_THREADS", "4")
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(*works):
    start = threading.Barrier(len(works))

    def run(work):
        start.wait()
        return work()

    with ThreadPoolExecutor(len(works)) as pool:
        return list(pool.map(run, works))


def test_each_thread_gets_the_result_of_its_own_input():
    step, values = squaring(), iter(range(THREADS * TIMES))
    assert step.plan.kernels[0].schedule["threads"] > 1

    def work():
        results = [(value := next(values), *step.replay([filled(value)])) for _ in range(TIMES)]
        return all(distinct(square) == {WIDTH * value**2} for value, square in results)

    assert all(together(*[work] * THREADS))


def test_no_step_of_a_shared_tape_is_lost_or_repeated():
    step, count = counting()
    seen = together(*[lambda: [step.replay([])[0].item() for _ in range(TIMES)]] * THREADS)
    assert sorted(np.ravel(seen)) == list(range(1, THREADS * TIMES + 1))
    assert distinct(count) == {THREADS * TIMES}


def test_a_tape_without_state_does_not_wait_for_one_with_state():
    square, x = squaring(), Tensor(filled(1))
    with ThreadPoolExecutor(1) as pool, eager.state_lock:
        assert pool.submit(lambda: distinct(*square.replay([x]))).result(60) == {WIDTH}


def test_state_that_is_an_input_is_read_between_steps():
    (step, count), square = counting(), squaring()

    def watch():
        return all(len(distinct(*square.replay([count]))) == 1 for _ in range(TIMES))

    assert together(lambda: [step.replay([]) for _ in range(TIMES)], watch)[1]


def test_a_shared_function_assigns_its_argument_once_a_call():
    total, calls = Tensor(0), Tensor(0)

    @zyxc.jit
    def add(tensor):
        tensor.assign(tensor + 2)
        calls.assign(calls + 1)

    together(*[lambda: [add(total) for _ in range(TIMES)]] * THREADS)
    assert (total.item(), calls.item()) == (2 * THREADS * TIMES, THREADS * TIMES)


def test_threads_freeze_and_replay_tapes_of_their_own(empty_cache):
    assert together(*[lambda: counted(TIMES)] * THREADS) == [{TIMES}] * THREADS


def test_weights_can_be_assigned_and_read_while_another_thread_replays():
    weight, x = Tensor.zeros(64), Tensor.ones(64)
    with Tape(x) as tape:
        step = tape.freeze([x * weight])

    def update():
        for _ in range(10 * TIMES):
            weight.assign(weight + 1)

    def watch(read):
        seen = [distinct(read()) for _ in range(10 * TIMES)]
        return all(len(each) == 1 for each in seen) and seen == sorted(seen, key=min)

    watchers = lambda: watch(lambda: step.replay([x])[0]), lambda: watch(lambda: weight)
    assert together(update, *watchers) == [None, True, True]
    assert distinct(weight, *step.replay([x])) == {10 * TIMES}
