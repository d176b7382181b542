"""Workers that are forked or spawned, and the pool of threads between and beside them."""

import sys

import pytest

from tests import processes
from tests.load.steps import WIDTH

_PRELUDE = """
    import json, multiprocessing, os, pathlib, signal, threading, time
    import zyxc
    from tests.load.steps import counted, counting, distinct, filled, squaring
"""


def run(script, threads=2):
    return processes.run(_PRELUDE + script, ZYXC_THREADS=str(threads))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_plan_and_replay(method):
    script = f"""
    own = counted(3)
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        tensor = pool.apply(zyxc.Tensor.neg, [zyxc.Tensor(2.0)])
        print(json.dumps([*map(list, [own, *pool.map(counted, [4, 5, 6])]), tensor.item()]))
    """
    assert run(script) == [[3], [4], [5], [6], -2]


def test_a_forked_child_plans_with_a_pattern_that_cannot_be_pickled(empty_cache):
    script = """
    from tests.custom import kernels

    def patterns_used(rows):
        return kernels.used(kernels.freeze(kernels.swiglu, kernels.normal((rows, 8), (rows, 8))))

    kernels.register(reference=lambda a, b: a.silu() * b, force=True)
    own = patterns_used(3)
    if not (child := os.fork()):
        signal.alarm(120)
        os._exit(patterns_used(5) != own)
    print(json.dumps([own, os.waitpid(child, 0)[1]]))
    """
    assert run(script) == [["swiglu"], 0]


def test_a_fork_while_other_threads_replay():
    script = """
    (step, count), square = counting(), squaring()
    jitted, x = zyxc.jit(lambda x: x @ x), zyxc.Tensor(filled(1))
    works = [lambda: step.replay([]), lambda: square.replay([x])[0], lambda: jitted(x)]
    is_over = threading.Event()

    def repeat(work):
        while not is_over.is_set():
            work()

    for work in works:
        work()
        threading.Thread(target=repeat, args=[work]).start()
    statuses = []
    for _ in range(12):
        if not (child := os.fork()):
            signal.alarm(60)
            (before,) = distinct(count)
            _, *squares = (work() for work in works)
            os._exit((distinct(count), distinct(*squares)) != ({before + 1}, {len(x)}))
        statuses.append(os.waitpid(child, 0)[1])
    is_over.set()
    print(json.dumps(statuses))
    """
    assert run(script) == [0] * 12


def test_far_more_threads_than_cores():
    script = """
    x = zyxc.Tensor.ones(1024, 1024)
    with zyxc.Tape(x) as tape:
        step = tape.freeze([x @ x])
    found = {step.replay([x])[0].numpy().min().item() for _ in range(3)}
    print(json.dumps([step.plan.kernels[0].schedule["threads"], *found]))
    """
    threads, *found = run(script, threads=64)
    assert threads >= 16 and found == [1024]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_idle_pool_sleeps_and_wakes():
    script = """
    def states():
        stats = pathlib.Path("/proc/self/task").glob("*/stat")
        return [stat.read_text().rpartition(")")[2].split()[0] for stat in stats]

    step, count = counting()
    alone = len(states())
    step.replay([])
    assert len(states()) > alone
    while states().count("R") > 1:
        time.sleep(0.01)
    step.replay([])
    print(json.dumps(list(distinct(count))))
    """
    assert run(script) == [2]


def test_truncating_the_cache_spares_a_process_that_has_loaded_from_it(empty_cache):
    script = """
    step = squaring()
    step.replay([filled(1)])
    for library in list(zyxc.settings.current().cache.rglob("*.so")):
        library.write_bytes(b"")
    squares = [each.replay([filled(2)])[0] for each in (step, squaring())]
    print(json.dumps([*distinct(*squares), *counted(2)]))
    """
    assert run(script) == [4 * WIDTH, 2]
