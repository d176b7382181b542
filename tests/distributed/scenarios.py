"""What every rank of a job runs: python -m tests.distributed.scenarios FOLDER [NAME...]

Each scenario asserts on its own rank. One job runs them all, since starting ranks is slow.
"""

import contextlib
import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import zyxc
from tests import clock
from tests.distributed.on_ranks import (
    Training,
    assert_follows_one_process,
    assert_in_step,
    assert_same_on_all,
    own,
    replaying,
    total,
)
from zyxc import DistributedError, DType, Tape, TapeError, Tensor, nn, optim
from zyxc.distributed import all_reduce, broadcast, rank, size
from zyxc.graph import build
from zyxc.graph.host import collectives

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


@scenario
def replays_follow_one_process(_):
    assert_follows_one_process(replaying, steps=50)


@scenario
def a_parameter_is_left_alone_only_if_no_rank_used_it(_):
    weights = [Tensor([1.0]) for _ in range(3)]
    with Tape() as tape:
        loss = weights[0] * 2 + (weights[1] * 0 if rank() == 0 else 0)
        optim.AdamW(0.5, weight_decay=1).update(weights, all_reduce(tape.gradient(loss, weights)))
    assert [weight.item() for weight in weights] == pytest.approx([0, 0.5, 1], abs=1e-6)


@scenario
def every_other_way_to_take_a_step_does_too(_):
    def mixed(training):
        return training.plain if rank() else replaying(training)

    assert_follows_one_process(lambda training: training.plain, 3)
    assert_follows_one_process(lambda training: training.realized, 3)
    assert_follows_one_process(lambda training: zyxc.jit(training.plain), 3)
    training = Training(is_shared=True)
    assert_same_on_all(mixed(training)(training.batch(0)))


@scenario
def mixed_precision_keeps_every_collective(_):
    training, x = Training(is_shared=True), own(2)
    batch = training.batch(0)
    with Tape(training.model) as tape:
        all_reduce([x])
        step = tape.freeze([training.record(tape, *batch)], inputs=batch, precision="f16")
    step.replay(batch)
    assert_same_on_all(training.model)
    assert [kernel.ops for kernel in step.plan.kernels].count(("all_reduce",)) == 3


@scenario
def every_dtype_and_op(_):
    for dtype in DType:
        parts = [np.array([at % 2, at + 1, 0]).astype(dtype.numpy) for at in range(size())]
        if not dtype.is_float:
            parts[-1][2] = dtype.bounds[1]
        stacked = np.stack(parts).astype(np.float64 if dtype.is_float else dtype.numpy)
        for op in ("sum", "max", "min", "mean")[: 4 if dtype.is_float else 3]:
            (got,) = all_reduce([Tensor(parts[rank()])], op)
            assert got.dtype is dtype
            assert got.tolist() == getattr(stacked, op)(axis=0).astype(dtype.numpy).tolist()


@scenario
def long_sums_of_integers_wrap(_):
    """Open MPI saturates in its vector loop, which a short array never reaches."""
    for dtype in DType:
        if dtype.numpy.kind in "iu":
            part = np.full(259, dtype.bounds[1] - 1, dtype.numpy)
            (got,) = all_reduce([Tensor(part)], "sum")
            assert got.tolist() == (part * size()).tolist()


@scenario
def large_tensors_travel_in_chunks(_):
    from zyxc.ranks import peers  # Importing it starts MPI.

    with mock.patch.object(peers, "CHUNK_BYTES", 64):
        values = np.arange(101, dtype=np.float32)
        tensor = Tensor(values * (rank() + 1))
        assert all_reduce([tensor], "sum")[0].tolist() == (values * total()).tolist()
        assert all_reduce([tensor], "max")[0].tolist() == (values * size()).tolist()
        broadcast([tensor], root=1)
        assert tensor.tolist() == (values * 2).tolist()


@scenario
def edge_values_and_shapes(_):
    for holder in range(size()):
        for op in ("sum", "max", "min"):
            assert np.isnan(all_reduce([Tensor(np.nan if rank() == holder else 1.0)], op)[0].item())
    assert all_reduce([Tensor([60000.0], DType.F16)])[0].item() == 60000
    assert all_reduce([]) == []
    twice = own(2)
    mixed = [own(0, 3), own(), twice, Tensor([rank() + 1]), twice, own(2, 3).T]
    for run in (all_reduce, zyxc.jit(all_reduce)):
        for given, got in zip(mixed, run(mixed, "sum"), strict=True):
            assert got.shape == given.shape and (got.numpy() == total()).all()


@scenario
def gradients_of_every_op(_):
    slopes = {"sum": total(), "mean": total() / size(), "max": total() * (rank() == size() - 1)}
    for op, slope in slopes.items():
        x = own(2)
        with Tape(x) as tape:
            (y,) = all_reduce([x], op)
            (inside,) = tape.gradient((y * (rank() + 1)).sum(), [x])
        (after,) = tape.gradient(y, [x])
        assert inside.tolist() == [slope] * 2
        if rank() == 0:
            assert after.tolist() == [slope * size() / total()] * 2
    x = Tensor([3.0])
    with Tape(x) as tape:
        (first,) = tape.gradient(all_reduce([x * x], "min")[0], [x])
        step = tape.freeze([first, *tape.gradient(first, [x])])
    assert [each.item() for each in step.replay([x])] == pytest.approx([6, 2])


@scenario
def reads_on_one_rank_send_nothing_twice(_):
    for ending in ("realize", "block", "drop"):
        x = own(2)
        tape = Tape(x)
        first, second, third = (all_reduce([x * factor], "sum")[0] for factor in (1, 2, 3))
        if rank() == 0:
            assert second.tolist() == [2 * total()] * 2
        if ending == "realize":
            tape.realize([first + second])
        elif ending == "block":
            tape.__exit__(None, None, None)
        del tape
        if rank() == size() - 1:
            assert (first + third).tolist() == [4 * total()] * 2
        assert_in_step()


@scenario
def equal_unused_constant_and_invariant_calls_all_happen(_):
    x, setting = own(2), own(2)
    with Tape(x) as tape:
        # On rank 0 the two calls are equal, and the last one's result is dropped.
        results = [*all_reduce([x], "sum"), *all_reduce([x * 2 if rank() else x], "sum")]
        results += all_reduce([Tensor.full((2,), rank() + 1.0)], "sum")
        results += all_reduce([setting * 1.0], "sum")
        (last,) = all_reduce([x], "max")
        step = tape.freeze([*results, last] if rank() else results)
    for extra in (0, 10):
        if rank() == 1:
            setting.assign(setting + extra)
        got = [each.tolist()[0] for each in step.replay([x])]
        assert got[:4] == [total(), 2 * total() - 1, total(), total() + extra]
    with Tape(x) as outer:
        results = [step.replay([x])[0] for _ in range(2)]
        outer.realize(results)
    assert results[1].tolist() == [total()] * 2
    assert_in_step()


@scenario
def one_rank_plans_again_alone(_):
    summed = zyxc.jit(lambda x: all_reduce([x.sum()], "sum")[0])
    assert summed(own(2)).item() == 2 * total()
    assert summed(own(3 if rank() == 1 else 2)).item() == 2 * total() + 2


@scenario
def values_that_only_a_replay_has_are_refused(_):
    x = own(2)
    with Tape(x) as tape:
        (y,) = all_reduce([x])
        tape.freeze([y], device="reference")
    with pytest.raises(TapeError, match="make it an output"):
        y.numpy()
    with pytest.raises(TapeError, match="make it an output"):
        tape.realize([y])
    with pytest.raises(TapeError, match="read or printed"), Tape(x) as tape:
        repr(all_reduce([x]))
        tape.freeze([])
    with contextlib.suppress(KeyError), Tape(x):
        x.assign(all_reduce([x])[0])
        raise KeyError
    assert x.tolist() == [rank() + 1] * 2
    assert_in_step()


@scenario
def ranks_that_disagree_all_raise(_):
    odd = rank() == 1
    calls = {
        r"F32\[2, 3\].*F32\[3, 2\]": lambda: all_reduce([own(3, 2) if odd else own(2, 3)]),
        r"F32\[2\] \(signature": lambda: all_reduce([own(2).to(DType.F16) if odd else own(2)]),
        "'mean'.*'sum'": lambda: all_reduce([own(2)], "sum" if odd else "mean"),
        r"F32\[2\]": lambda: all_reduce([own(0 if odd else 2)]),
        "all_reduce.*broadcast": lambda: (broadcast if odd else all_reduce)([own(2)]),
        r"F32\[2\].*F32\[9\]": lambda: zyxc.jit(all_reduce)([own(9 if odd else 2)]),
    }
    for words, call in calls.items():
        with pytest.raises(DistributedError, match=words):
            call()
        assert_in_step()


@scenario
def a_bad_index_on_one_rank_changes_no_state_on_any(_):
    def lookup(batch):
        all_reduce([own(3)[batch[1] // 520]])

    for make_step in (replaying, lambda t: t.realized, lambda t: t.plain, lambda _: lookup):
        training = Training(is_shared=True)
        step, before, (x, y) = make_step(training), training.state(), training.batch(0)
        with pytest.raises(IndexError, match="out of range"):
            step([x, y + Tensor(9000 * (rank() == 1))])
        assert all(map(np.array_equal, training.state(), before))
        step([x, y])
        assert_same_on_all(training.model)


@scenario
def broadcast_covers_buffers_and_reaches_frozen_tapes(_):
    zyxc.manual_seed(rank())
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), Tensor.ones(2, 3)
    model(Tensor.randn(4, 3))
    with Tape(x) as tape:
        step = tape.freeze([model.eval()(x)])
    step.replay([x])
    broadcast(model)
    assert_same_on_all([model.state_dict(), step.replay([x])])
    others = [own(2).to(DType.BF16), own(0), Tensor(rank())]
    broadcast(others, root=1)
    assert [each.tolist() for each in others] == [[2, 2], [], 1]


@scenario
def a_saved_tape_keeps_its_collectives(folder):
    training = Training(is_shared=True)
    step = training.frozen()
    if rank() == 0:
        step.save(folder / "step.zyxc")
    all_reduce([])
    loaded = zyxc.load(folder / "step.zyxc")
    for at in range(2):
        assert (
            loaded.replay(training.batch(at))[0].item() == step.replay(training.batch(at))[0].item()
        )


# These two need a compiler and exactly two ranks. They come last, as one changes the cache.


@scenario
def one_rank_searches_for_all(folder):
    """With a cache for each rank, as on separate machines."""
    os.environ["ZYXC_CACHE"] = str(folder / f"cache-{rank()}")
    x = own(64, 64)
    with Tape(x) as tape:
        step = tape.freeze([all_reduce([x @ x])[0] + x], tune=1)
    assert step.plan.measured and (step.plan.trials > 0) == (rank() == 0)
    assert_same_on_all([Tensor([kernel.seconds for kernel in step.plan.kernels], DType.F64)])
    assert step.replay([x])[0].numpy()[0, 0] == 64 * 2.5 + rank() + 1


@scenario
def buckets_arrive_while_a_rank_computes(folder):
    """Rank 1 never waits until rank 0 has its result, so only its own thread can have sent it."""
    values = np.ones(1 << 20, np.float32)
    call = collectives.bucket([build.data(values)], "sum", 0).attr
    exchange, result = collectives.CollectiveRun(1), np.empty_like(values)
    ticket = exchange.send(call, [values], result)
    if rank() == 0:
        exchange.wait(ticket)
        (folder / "arrived").touch()
    while not (folder / "arrived").exists():
        time.sleep(0.01)
    exchange.wait(ticket)
    assert (result == size()).all()


if __name__ == "__main__":
    clock.install()
    folder, *names = sys.argv[1:]
    for name in names or SCENARIOS:
        SCENARIOS[name](Path(folder))
        all_reduce([])
        if rank() == 0:
            print(name, flush=True)
