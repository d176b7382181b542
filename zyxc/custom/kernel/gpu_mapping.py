"""Mapping a portable kernel's groups and threads onto a GPU's grid."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from zyxc.custom.kernel.barriers import without_barriers
from zyxc.graph.dtypes import DType
from zyxc.kernel.gpu.group_reduce import shared_bytes
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.ir.index import ZERO, Index, Variable, ceil_div, fixed, unravel, volume
from zyxc.kernel.ir.loops import (
    Access,
    Barrier,
    Bind,
    Buffer,
    Define,
    Function,
    If,
    Intrinsic,
    Kind,
    Loop,
    LoopKernel,
    Space,
    Statement,
    Store,
    Value,
    has_barrier,
    loops_in,
    map_bodies,
)

_SERIAL_THREADS = 64
_MAX_PRIVATE_BYTES = 512


def map_to_groups(
    arguments: Sequence[Buffer], function: Function, target: GpuTarget
) -> LoopKernel | None:
    """One work group per group, or None if it lacks the threads or the shared memory."""
    loops = loops_in(function.body, Kind.THREAD)
    threads = max((volume(_thread_variables(loop)) for loop in loops), default=0)
    if not 1 < threads <= target.group_threads:
        return None
    thread, buffers = Variable("thread", threads), list(function.locals)
    before, group = _split_hoisted(function)
    body = list(_lower_group(group.body, thread, buffers))
    if sum(shared_bytes(each.dtype, each.size) for each in buffers) > target.group_bytes:
        return None
    body = body[:-1] if isinstance(body[-1], Barrier) else body
    grid = group._replace(body=[_full_loop(thread, Kind.THREAD, body)])
    return LoopKernel(tuple(arguments), (Function([*before, grid], buffers, threads),))


def map_to_threads(
    arguments: Sequence[Buffer], function: Function, target: GpuTarget
) -> LoopKernel:
    """One GPU thread per group, which runs it serially as a CPU would. This fits any size."""
    buffers = list(function.locals)
    before, group = _split_hoisted(function)
    count, threads = group.variable.extent, min(_SERIAL_THREADS, target.group_threads)
    block, thread = Variable("block", ceil_div(count, threads)), Variable("thread", threads)
    own = block.index * threads + thread.index
    body = without_barriers(group.body, buffers)
    is_private = sum(each.nbytes for each in buffers) <= _MAX_PRIVATE_BYTES
    homes = {
        each: replace(each, space=Space.PRIVATE)
        if is_private
        else replace(each, size=each.size * count, space=Space.WORKSPACE)
        for each in buffers
    }

    def moved(access: Access) -> Access:
        if access.buffer not in homes:
            return access
        start = ZERO if is_private else group.variable.index * access.buffer.size
        return replace(access, buffer=homes[access.buffer], index=start + access.index)

    work = If((count - 1 - own,), [*_bind(group.variable, own), *_serial(body, moved)], [])
    grid = _full_loop(block, Kind.GROUP, [_full_loop(thread, Kind.THREAD, [work])])
    private, workspaces = (list(homes.values()), []) if is_private else ([], list(homes.values()))
    return LoopKernel((*arguments, *workspaces), (Function([*before, grid], private, threads),))


def _split_hoisted(function: Function) -> tuple[list[Statement], Loop]:
    """The statements hoisted out of the loop over groups, and that loop."""
    (group,) = (each for each in function.body if isinstance(each, Loop))
    return [each for each in function.body if each is not group], group


def _full_loop(variable: Variable, kind: Kind, body: list[Statement]) -> Loop:
    return Loop(variable, ZERO, fixed(variable.extent), kind, body)


def _bind(variable: Variable, index: Index) -> list[Statement]:
    value = Value(DType.I32 if index.high < 2**31 else DType.I64)
    return [Define(value, Intrinsic.INDEX, (), index), Bind(variable, value)]


def _thread_variables(outermost: Loop) -> list[Variable]:
    return [loop.variable for loop in loops_in([outermost], Kind.THREAD)]


def _lower_group(
    body: Sequence[Statement], thread: Variable, buffers: list[Buffer]
) -> Iterator[Statement]:
    """Lower group-level code: every thread computes it, and only the first one stores."""
    for statement in body:
        match statement:
            case Loop(kind=Kind.THREAD):
                yield from _thread_loop(statement, thread, buffers)
            case Store():
                yield from (If((0 - thread.index,), [statement], []), Barrier())
            case Define(attr=Access(buffer)) if buffer.space is not Space.INPUT:
                yield from (statement, Barrier())  # Nobody may overwrite it before all have read.
            case _:
                yield map_bodies(statement, lambda inner: _lower_group(inner, thread, buffers))


def _thread_loop(loop: Loop, thread: Variable, buffers: list[Buffer]) -> Iterator[Statement]:
    members = _thread_variables(loop)
    count = volume(members)
    if count < thread.extent and has_barrier(loop):
        # The idle threads must reach the barriers too, so those move out of the branch.
        yield from _lower_group(without_barriers([loop], buffers), thread, buffers)
        return
    places = unravel(thread.index, members).items() if count else ()
    body = [each for member, index in places for each in _bind(member, index)]
    inner: Statement = loop
    while isinstance(inner, Loop) and inner.kind is Kind.THREAD:
        *hoisted, inner = inner.body or [Barrier()]
        body += hoisted
    body += [] if isinstance(inner, Barrier) else [inner]
    if count:
        yield from body if count == thread.extent else [If((count - 1 - thread.index,), body, [])]
        yield Barrier()


def _serial(body: Sequence[Statement], moved: Callable[[Access], Access]) -> Iterator[Statement]:
    for statement in body:
        match statement:
            case Loop(body=inner):
                yield statement._replace(kind=Kind.SERIAL, body=list(_serial(inner, moved)))
            case Define(attr=Access() as access):
                yield statement._replace(attr=moved(access))
            case Store(access, value):
                yield Store(moved(access), value)
            case _:
                yield map_bodies(statement, lambda inner: _serial(inner, moved))
