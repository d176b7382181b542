"""Recording an `all_reduce`: tensors go into buckets, each of which is one collective."""

from collections.abc import Sequence

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.host import collectives
from zyxc.graph.node import Node, constant
from zyxc.graph.transforms.gradients import with_gradient
from zyxc.tensor.tracing.recording import note_collective

# More buckets let more of the sending overlap the backward pass, but each costs a round trip.
_BUCKETS = 8
_MIN_BYTES, _MAX_BYTES = 1 << 19, 1 << 25


def reduced(nodes: Sequence[Node], op: str) -> list[Node]:
    """Each of `nodes`, combined over the ranks. Halves are combined as F32 and rounded once."""
    wide = [build.cast(node, node.dtype.accumulator) for node in nodes]
    results, groups = list(wide), _grouped(wide)
    for number, group in enumerate(groups):
        signature = collectives.signature_of(nodes, number)
        bucket = note_collective(collectives.bucket([wide[at] for at in group], op, signature))
        start = 0
        for at in group:
            part = build.narrow(bucket, 0, start, wide[at].size)
            results[at] = _differentiable(build.reshape(part, wide[at].shape), wide[at], op)
            start += wide[at].size
    if not groups:  # Still send one, so that a rank that does have data sees the mismatch.
        nothing = [constant(0, (), DType.U8)]
        note_collective(collectives.bucket(nothing, "sum", collectives.signature_of(nodes)))
    return [build.cast(result, node.dtype) for result, node in zip(results, nodes, strict=True)]


def _grouped(nodes: Sequence[Node]) -> list[list[int]]:
    """The positions in each bucket. Only shapes and dtypes decide, so that all ranks agree.

    Buckets fill in reverse order, as a backward pass finishes a model's last layer first.
    """
    bucket_bytes = min(max(sum(node.nbytes for node in nodes) // _BUCKETS, _MIN_BYTES), _MAX_BYTES)
    full: list[list[int]] = []
    filling: dict[DType, tuple[list[int], int]] = {}
    for at, node in reversed(list(enumerate(nodes))):
        if node.size:
            group, nbytes = filling.pop(node.dtype, ([], 0))
            group.append(at)
            if nbytes + node.nbytes >= bucket_bytes:
                full.append(group)
            else:
                filling[node.dtype] = group, nbytes + node.nbytes
    return [group[::-1] for group in (*full, *(group for group, _ in filling.values()))]


def _differentiable(result: Node, source: Node, op: str) -> Node:
    """The gradient is that of the sum of all ranks' targets, and so a collective itself."""

    def rule(gradient: Node, combined: Node, own: Node) -> list[Node]:
        if op in ("sum", "mean"):
            return reduced([gradient], op)
        is_winner = own.equals(combined)
        total, winners = reduced([gradient, build.cast(is_winner, own.dtype)], "sum")
        return [build.where(is_winner, total / winners, 0)]

    return with_gradient(result, [source], rule) if source.dtype.is_float else result
