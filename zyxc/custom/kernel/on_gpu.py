"""A portable kernel's loops on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from zyxc.custom.kernel.barriers import without_barriers
from zyxc.graph.dtypes import DType
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.gpu.team import shared_bytes
from zyxc.kernel.index import ZERO, Index, Variable, ceil_div, fixed, unravel, volume
from zyxc.kernel.loops import (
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
    walk,
)

_SERIAL_THREADS = 64
_MOST_PRIVATE_BYTES = 512


def in_groups(
    arguments: Sequence[Buffer], function: Function, target: GpuTarget
) -> LoopKernel | None:
    """Each of its groups as one of the GPU's, or None if they are too large for that."""
    loops = (each for each in walk(function.body) if _is_kind(each, Kind.THREAD))
    threads = max((volume(_members(loop)) for loop in loops if isinstance(loop, Loop)), default=0)
    if not 1 < threads <= target.group_threads:
        return None
    thread, buffers = Variable("thread", threads), list(function.locals)
    before, group = _parts(function)
    body = list(_together(group.body, thread, buffers))
    if sum(shared_bytes(each.dtype, each.size) for each in buffers) > target.group_bytes:
        return None
    body = body[:-1] if isinstance(body[-1], Barrier) else body
    grid = group._replace(body=[_over(thread, Kind.THREAD, body)])
    return LoopKernel(tuple(arguments), (Function([*before, grid], buffers, threads),))


def in_threads(arguments: Sequence[Buffer], function: Function, target: GpuTarget) -> LoopKernel:
    """Each of its groups on one of the GPU's threads, as on a CPU's. This suits any size."""
    buffers = list(function.locals)
    before, group = _parts(function)
    count, threads = group.variable.extent, min(_SERIAL_THREADS, target.group_threads)
    block, thread = Variable("block", ceil_div(count, threads)), Variable("thread", threads)
    own = block.index * threads + thread.index
    body = without_barriers(group.body, buffers)
    is_private = sum(each.nbytes for each in buffers) <= _MOST_PRIVATE_BYTES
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

    work = If((count - 1 - own,), [*_bound(group.variable, own), *_serial(body, moved)], [])
    grid = _over(block, Kind.GROUP, [_over(thread, Kind.THREAD, [work])])
    private, workspaces = (list(homes.values()), []) if is_private else ([], list(homes.values()))
    return LoopKernel((*arguments, *workspaces), (Function([*before, grid], private, threads),))


def _is_kind(statement: Statement, kind: Kind) -> bool:
    return isinstance(statement, Loop) and statement.kind is kind


def _parts(function: Function) -> tuple[list[Statement], Loop]:
    """What the builder has lifted out of the loop over groups, and that loop."""
    (group,) = (each for each in function.body if isinstance(each, Loop))
    return [each for each in function.body if each is not group], group


def _over(variable: Variable, kind: Kind, body: list[Statement]) -> Loop:
    return Loop(variable, ZERO, fixed(variable.extent), kind, body)


def _bound(variable: Variable, index: Index) -> list[Statement]:
    value = Value(DType.I32 if index.high < 2**31 else DType.I64)
    return [Define(value, Intrinsic.INDEX, (), index), Bind(variable, value)]


def _members(outermost: Loop) -> list[Variable]:
    loops = (each for each in walk([outermost]) if isinstance(each, Loop))
    return [loop.variable for loop in loops if loop.kind is Kind.THREAD]


def _together(
    body: Sequence[Statement], thread: Variable, buffers: list[Buffer]
) -> Iterator[Statement]:
    """What belongs to the whole group, every thread computes and the first one stores."""
    for statement in body:
        match statement:
            case Loop(kind=Kind.THREAD):
                yield from _by_members(statement, thread, buffers)
            case Loop(body=inner):
                yield statement._replace(body=list(_together(inner, thread, buffers)))
            case If(conditions, then, otherwise):
                sides = (list(_together(side, thread, buffers)) for side in (then, otherwise))
                yield If(conditions, *sides)
            case Store():
                yield from (If((0 - thread.index,), [statement], []), Barrier())
            case Define(attr=Access(buffer)) if buffer.space is not Space.INPUT:
                yield from (statement, Barrier())  # Nobody may overwrite it before all have read.
            case _:
                yield statement


def _by_members(loop: Loop, thread: Variable, buffers: list[Buffer]) -> Iterator[Statement]:
    members = _members(loop)
    count = volume(members)
    if count < thread.extent and any(isinstance(each, Barrier) for each in walk([loop])):
        # The spare threads must reach the barriers too, so those move out of the branch.
        yield from _together(without_barriers([loop], buffers), thread, buffers)
        return
    places = unravel(thread.index, members).items() if count else ()
    body = [each for member, index in places for each in _bound(member, index)]
    inner: Statement = loop
    while isinstance(inner, Loop) and inner.kind is Kind.THREAD:
        *lifted, inner = inner.body or [Barrier()]
        body += lifted
    body += [] if isinstance(inner, Barrier) else [inner]
    if count:
        yield from body if count == thread.extent else [If((count - 1 - thread.index,), body, [])]
        yield Barrier()


def _serial(body: Sequence[Statement], moved: Callable[[Access], Access]) -> Iterator[Statement]:
    for statement in body:
        match statement:
            case Loop(body=inner):
                yield statement._replace(kind=Kind.SERIAL, body=list(_serial(inner, moved)))
            case If(conditions, then, otherwise):
                yield If(conditions, *(list(_serial(side, moved)) for side in (then, otherwise)))
            case Define(attr=Access() as access):
                yield statement._replace(attr=moved(access))
            case Store(access, value):
                yield Store(moved(access), value)
            case _:
                yield statement
