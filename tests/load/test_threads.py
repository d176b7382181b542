"""Replays from several threads at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zyxc
from tests.load.steps import WIDTH, counted, counting, distinct, filled, squaring
from zyxc import Tape, Tensor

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


def test_nor_is_one_that_assigns_its_argument():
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
