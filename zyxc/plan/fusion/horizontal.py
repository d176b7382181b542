"""Horizontal fusion of elementwise functions of one value, like an activation and its slope."""

from collections.abc import Collection, Mapping, Sequence

from zyxc.graph.node import Node
from zyxc.graph.ops import ELEMENTWISE, TRANSCENDENTAL


def horizontal_groups(
    values: Sequence[Node],
    users: Mapping[Node, Sequence[Node]],
    results: Collection[Node],
    free: Collection[Node],
) -> dict[Node, list[Node]]:
    """For a value, its followers: later elementwise values that depend only on the same source.

    Computing them early pays if it saves storing their operands, or hides a costly function behind
    a kernel's other work.
    """
    source_of: dict[Node, Node] = {}
    groups: dict[Node, list[Node]] = {}
    for value in values:
        if value.op in ELEMENTWISE:
            sources = {source_of.get(x, x) for x in value.inputs if x not in free}
            if len(sources) == 1:
                source_of[value] = source = sources.pop()
                groups.setdefault(source, []).append(value)

    followers = {}
    for source, group in groups.items():
        first, *later = [
            member
            for member in group
            if member in results or any(source_of.get(user) is not source for user in users[member])
        ]
        late = [member for member in group if member.serial > first.serial]
        kept_alive = {x for member in late for x in member.inputs if x.serial < first.serial}
        is_costly = any(member.op in TRANSCENDENTAL for member in late)
        if later and (is_costly or sum(x not in free for x in kept_alive) > len(later)):
            followers[first] = later
    return followers
