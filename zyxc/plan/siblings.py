"""Finding functions of one value that are cheaper together, like an activation and its slope."""

from collections.abc import Collection, Mapping, Sequence

from zyxc.graph.node import Node
from zyxc.graph.ops import ELEMENTWISE, TRANSCENDENTAL


def find_siblings(
    values: Sequence[Node],
    users: Mapping[Node, Sequence[Node]],
    results: Collection[Node],
    free: Collection[Node],
) -> dict[Node, list[Node]]:
    """For a value, later ones that depend on nothing but the same source.

    Computing those early pays if it saves storing their operands, or hides a costly function
    behind a kernel's other work.
    """
    source_of: dict[Node, Node] = {}
    families: dict[Node, list[Node]] = {}
    for value in values:
        if value.op in ELEMENTWISE:
            sources = {source_of.get(x, x) for x in value.inputs if x not in free}
            if len(sources) == 1:
                source_of[value] = source = sources.pop()
                families.setdefault(source, []).append(value)

    siblings = {}
    for source, family in families.items():
        first, *later = [
            member
            for member in family
            if member in results or any(source_of.get(user) is not source for user in users[member])
        ]
        late = [member for member in family if member.serial > first.serial]
        kept = {x for member in late for x in member.inputs if x.serial < first.serial}
        is_costly = any(member.op in TRANSCENDENTAL for member in late)
        if later and (is_costly or sum(x not in free for x in kept) > len(later)):
            siblings[first] = later
    return siblings
