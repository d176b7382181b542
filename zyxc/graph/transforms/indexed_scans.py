"""A scan's body that indexes its own sequences, by a counter."""

import functools

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node
from zyxc.graph.ops import Op, Scatter
from zyxc.graph.program import Control, Program

COUNTER = DType.I32


@functools.lru_cache(maxsize=32)
def indexed_body(scan: Control, is_while: bool = False) -> Program:
    """It gathers its elements, and scatters its outputs in place.

    Its inputs are the carries, the stacked outputs, the counter, the sequences and the constants.
    For a `while`, a flag comes before them all.
    """
    (body,), count = scan.bodies, scan.carry_count
    types = [*[((), DType.Bool)] * is_while, *scan.result_types, ((), COUNTER)]
    for slot, (_, _, shape, dtype, _) in enumerate(body.inputs[count:]):
        types.append(((scan.length, *shape) if slot < scan.sequence_count else shape, dtype))
    every = [build.placeholder(slot, *each) for slot, each in enumerate(types)]
    inputs = every[is_while:]
    *stacks, counter = inputs[count : len(scan.result_types) + 1]
    rest = inputs[len(scan.result_types) + 1 :]
    sequences, constants = rest[: scan.sequence_count], rest[scan.sequence_count :]
    index = counter.like(scan.length - 1) - counter if scan.reverse else counter

    def indices(stack: Node) -> Node:
        return build.expand(index, (1, *stack.shape[1:]))

    # Not through `build`, which would hold a length that varies to more than 0.
    rows = (Node(Op.GATHER, (x, indices(x)), (1, *x.shape[1:]), x.dtype, 0) for x in sequences)
    elements = [build.reshape(row, row.shape[1:]) for row in rows]
    nodes = body.nodes([*inputs[:count], *elements, *constants])
    updates = {every[0]: counter + 1 < scan.length} if is_while else {}
    updates |= {inputs[slot]: nodes[at] for slot, at in body.updates}
    for stack, at in zip(stacks, body.outputs, strict=True):
        row = build.reshape(nodes[at], (1, *stack.shape[1:]))
        updates[stack] = Node(
            Op.SCATTER, (stack, indices(stack), row), stack.shape, stack.dtype, Scatter(None, 0)
        )
    return body.rebuilt(nodes, every, [], updates | {counter: counter + 1}, constants)
