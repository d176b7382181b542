"""Dividing a block's graph into stages. Each is one loop nest, which stores tiles."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from zyxc.graph.editing import reachable, strip_views
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, SLOW_OPS, VIEWS, Op
from zyxc.kernel.tiled.axes import STAGE_OPS

_MAX_RECOMPUTED = 6  # simple operations
_PLAIN_VIEWS = VIEWS - {Op.CONCAT, Op.PAD}


class Stage(NamedTuple):
    outputs: list[Node]  # the root, then values that a reduction stores on its way
    inputs: list[Node]
    reduction: Node | None


def partition(
    roots: Sequence[Node], stored: Iterable[Node], entry_costs: Mapping[Node, int]
) -> list[Stage]:
    """Stages in an order in which they can run. They store `roots` and `stored`, among others."""
    nodes = ancestors(roots)
    users: dict[Node, set[Node]] = {node: set() for node in nodes}
    for node in nodes:
        for source in node.inputs:
            users[source].add(node)
    stored, in_epilogues = {*roots, *stored}, set[Node]()
    for node in reversed(nodes):
        if node.op in STAGE_OPS:
            epilogue = _epilogue(node, users, roots, in_epilogues)
            in_epilogues.update(epilogue)
            stored.add(epilogue[-1])
        if node.op is Op.CONTRACT and any(node.attr.free):
            operands = (strip_views(each, _PLAIN_VIEWS)[0] for each in node.inputs)
            stored.update(each for each in operands if each.inputs)
    read_by: dict[Node, set[Node]] = {}  # the roots of the stages that would compute each value
    for node in reversed(nodes):
        read_by[node] = set().union(*({x} if x in stored else read_by[x] for x in users[node]))
        is_shared = len(read_by[node]) > 1 and node.op not in VIEWS
        if is_shared and _cost(node, stored, entry_costs) > _MAX_RECOMPUTED:
            stored.add(node)
    return [_stage([node], stored) for node in nodes if node in stored]


def _epilogue(
    node: Node, users: Mapping[Node, set[Node]], roots: Collection[Node], taken: set[Node]
) -> list[Node]:
    """`node` and the elementwise work after it, as far as only the last value is needed."""
    members, length, waiting = [node], 1, set(users[node])
    while waiting and members[-1] not in roots and node.op in (Op.REDUCE, Op.CONTRACT):
        waiting.remove(user := min(waiting, key=lambda each: each.serial))
        is_closed = not waiting
        is_renaming = is_closed and user.op in (Op.RESHAPE, Op.PERMUTE)
        if user in taken or not (user.op in ELEMENTWISE or is_renaming):
            break
        members.append(user)
        waiting |= users[user]
        length = len(members) if is_closed and (not is_renaming or user in roots) else length
    return members[:length]


def _cost(node: Node, stored: set[Node], entry_costs: Mapping[Node, int]) -> int:
    """Of computing one element again. What is broadcast is computed outside the inner loop."""
    inlined = reachable([node], lambda x: () if x in stored or x.op is Op.EXPAND else x.inputs)
    return sum(
        SLOW_OPS[x.op].weight * 2 if x.op in SLOW_OPS else entry_costs.get(x, x.op in ELEMENTWISE)
        for x in inlined - stored
    )


def _stage(outputs: list[Node], stored: set[Node]) -> Stage:
    given = stored.difference(outputs)
    members = ancestors(outputs, given.__contains__)
    reduction = next((x for x in members if x.op in STAGE_OPS and x not in given), None)
    return Stage(outputs, [x for x in members if x in given], reduction)


def with_multi_output_fusion(stages: Sequence[Stage], core: Collection[Node]) -> list[Stage]:
    """An elementwise stage moves into its first reader, if that reduces it as it is.

    Both must be in the `core`. The other stages check skipping, and do not run for every block.
    """
    stored = {node for stage in stages for node in stage.outputs}
    fused = list(stages)
    for stage in stages:
        (value,) = stage.outputs
        at = next((at for at, other in enumerate(fused) if value in other.inputs), None)
        if at is None or stage.reduction or value not in core or fused[at].outputs[0] not in core:
            continue
        if _reduces_in_place(fused[at], value, stored):
            fused[at] = _stage([*fused[at].outputs, value], stored)
            fused.remove(stage)
    return fused


def in_order(stages: Sequence[Stage], phase: Callable[[Stage], int]) -> list[Stage]:
    """Within a phase, those that store least go first, so that a later one can overwrite a tile."""
    waiting, ordered, done = list(stages), [], set[Node]()
    while waiting:
        ready = (stage for stage in waiting if done.issuperset(stage.inputs))
        ordered.append(min(ready, key=lambda x: (phase(x), sum(node.size for node in x.outputs))))
        waiting.remove(ordered[-1])
        done.update(ordered[-1].outputs)
    return ordered


def _reduces_in_place(stage: Stage, value: Node, stored: set[Node]) -> bool:
    reduction = stage.reduction
    if not reduction or reduction.op not in (Op.REDUCE, Op.CONTRACT) or len(stage.outputs) > 1:
        return False
    if reduction.op is Op.CONTRACT and any(reduction.attr.free):
        return False
    direct = reachable(
        reduction.inputs, lambda x: x.inputs if x.op in ELEMENTWISE and x not in stored else ()
    )
    others = ancestors(stage.outputs, lambda x: x in stage.inputs)
    readers = [x for x in others if value in x.inputs and x not in stage.inputs]
    are_aligned = reduction.op is Op.REDUCE or reduction.attr.left == reduction.attr.right
    behind_views = ancestors([x for x in direct if x.op in VIEWS], stored.__contains__)
    is_direct = all(x is reduction or x in direct for x in readers)
    return are_aligned and is_direct and value in direct and value not in behind_views
