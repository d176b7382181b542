"""Data-parallel training on several processes, which `mpiexec` starts. Without it there is one.

>>> from zyxc import Tensor, distributed
>>> distributed.rank(), distributed.size()
(0, 1)
>>> distributed.all_reduce([Tensor([1.0, 2.0])])[0].tolist()
[1.0, 2.0]
"""

from __future__ import annotations

import operator
from typing import Any

from zyxc.errors import DTypeError, SettingError, TapeError
from zyxc.graph.host import collectives
from zyxc.graph.host.memory import allocate
from zyxc.graph.node import type_text
from zyxc.nn import Module
from zyxc.ranks.intent import Intent
from zyxc.ranks.world import peers
from zyxc.tensor import eager
from zyxc.tensor.handle import as_subclass, from_array, node_of, wrap
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing import buckets
from zyxc.tensor.tracing.recording import thread
from zyxc.tensor.tracing.tape import tensors_in
from zyxc.tensor.unused_gradient import ReducedUnusedGradient, UnusedGradient

__all__ = ["all_reduce", "broadcast", "rank", "size"]


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    job = peers()
    return job.rank if job else 0


def size() -> int:
    """How many processes the job has."""
    job = peers()
    return job.size if job else 1


def all_reduce(tensors: Any, op: str = "mean") -> list[Tensor]:
    """Each tensor's "mean", "sum", "max" or "min" over the ranks, with the same bits on all.

    Every rank makes the same calls in the same order, with the same shapes and dtypes. Outside a
    tape the exchange happens now. On a tape it happens when the tape ends or in each replay,
    whether or not a rank uses the results.
    """
    given = tensors_in(tensors, "all_reduce")
    if op not in collectives.OPS:
        raise SettingError(f"all_reduce got op={op!r}; use {', '.join(map(repr, collectives.OPS))}")
    for at, tensor in enumerate(given):
        if op == "mean" and not tensor.dtype.is_float:
            raise DTypeError(
                f"all_reduce takes the mean of floats only, but tensor {at} is "
                f"{type_text(tensor.shape, tensor.dtype)}; cast it, or pass op='sum'"
            )
    if peers() is None:
        for recording in thread.open:
            recording.assumes_one_rank = True
        return [tensor.clone() for tensor in given]
    unused = [isinstance(tensor, UnusedGradient) and op in ("sum", "mean") for tensor in given]
    given = [
        t.where(t != 0, -0.0) if is_unused else t
        for t, is_unused in zip(given, unused, strict=True)
    ]
    if not thread.open:
        _realize_or_tell(given)
    results = buckets.reduced(list(map(node_of, given)), op)
    eager.flush_collectives()
    return [
        as_subclass(wrap(result), ReducedUnusedGradient if is_unused else Tensor)
        for result, is_unused in zip(results, unused, strict=True)
    ]


def broadcast(model_or_list: Any, root: int = 0) -> list[Tensor]:
    """Assign the values that the rank `root` has to the same tensors of every rank, and list them.

    Of a module, those are its parameters and its buffers.
    """
    tensors = _state_of(model_or_list)
    if not 0 <= operator.index(root) < size():
        raise SettingError(f"broadcast got root={root}; the ranks are 0 to {size() - 1}")
    if thread.open:
        raise TapeError("broadcast cannot be recorded; call it before the tape opens, outside jit")
    job = peers()
    if job is None:
        return tensors
    if job.rank == root:
        _realize_or_tell(tensors)
        arrays = [tensor.numpy() for tensor in tensors]
    else:
        arrays = [allocate(tensor.shape, tensor.dtype) for tensor in tensors]
    signature = collectives.signature_of(list(map(node_of, tensors)))
    words = f"broadcast(root={root}) of {collectives.describe_arrays(arrays, signature)}"
    exchange = collectives.CollectiveRun(1)
    exchange.wait(exchange.begin(job.broadcast(Intent(words, lambda: words), arrays, root)))
    if job.rank != root:
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.assign(from_array(array))
    return tensors


def _state_of(things: Any) -> list[Tensor]:
    if isinstance(things, Module):
        return [*things.parameters(), *things.buffers()]
    if isinstance(things, dict):
        things = list(things.values())
    if isinstance(things, list | tuple):
        return [tensor for thing in things for tensor in _state_of(thing)]
    return tensors_in(things, "broadcast")


def _realize_or_tell(tensors: list[Tensor]) -> None:
    """A check that fails on the way to a collective fails that collective on every rank."""
    with collectives.CollectiveRun(1):
        eager.realize(tensors)
