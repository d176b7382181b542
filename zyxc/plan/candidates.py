"""The kernels that could be part of a plan."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from zyxc.backends.protocol import Backend
from zyxc.graph import build
from zyxc.graph.collectives import is_collective
from zyxc.graph.node import Node, form
from zyxc.graph.ops import LEAVES, VIEWS, Op
from zyxc.graph.program import Program
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.lowering import Piece, without_offsets
from zyxc.plan.fusion import Region, is_product, regions
from zyxc.plan.values import Values
from zyxc.tune.tunable import Generated, Tunable

_OPS_IN_A_NAME = 5


@dataclass(eq=False)
class Candidate:
    """Reads stored values and stores others. It runs at `position` in the trace's order."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    members: tuple[Node, ...]  # what it computes on the way, latest first
    kernel: Tunable | None  # None for a call to a host routine
    offsets: Sequence[int] = ()  # bytes into each input at which its argument starts
    is_steady: bool = False
    is_greedy: bool = False
    covers: Sequence[Node] = ()  # the values that no other kernel has to compute, given this one
    pattern: str | None = None
    position: int = -1  # by default, that of its last output

    def __post_init__(self) -> None:
        if self.position < 0:
            self.position = max(value.serial for value in self.outputs)

    @property
    def is_collective(self) -> bool:
        return self.kernel is None and is_collective(self.members[0].attr)

    @property
    def ops(self) -> tuple[str, ...]:
        members = (node for node in reversed(self.members) if node.op not in LEAVES)
        return tuple(n.attr.routine if n.op is Op.CALL else n.op.name.lower() for n in members)

    @property
    def name(self) -> str:
        views = {op.name.lower() for op in VIEWS}
        counts = collections.Counter([op for op in self.ops if op not in views] or self.ops[-1:])
        shown = [f"{op}×{count}" if count > 1 else op for op, count in counts.items()]
        if len(shown) > _OPS_IN_A_NAME:
            shown[_OPS_IN_A_NAME:] = ["…"]
        what = self.pattern or "+".join(shown) or "copy"
        return f"{what} {form(self.outputs[0].shape, self.outputs[0].dtype)}"


class Kernels:
    """Generated kernels, one object for all the places that have the same piece."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._known: dict[Piece, Generated] = {}
        target = backend.target
        self.binds_allocations = isinstance(target, GpuTarget)
        self.offset_bytes = target.offset_bytes if isinstance(target, GpuTarget) else 1
        self.most_arguments = target.arguments if isinstance(target, GpuTarget) else sys.maxsize

    def of(self, piece: Piece) -> Generated:
        if piece not in self._known:
            self._known[piece] = Generated(piece, self._backend)
        return self._known[piece]

    def copy(self, value: Node) -> Generated:
        source = build.placeholder(0, (value.size,), value.dtype)
        return self.of(Piece(Program.capture([source], [source]), ((0,), (0,))))


def find_candidates(
    values: Values,
    kernels: Kernels,
    given: Iterable[Candidate] = (),
    known: Mapping[Node, Sequence[Candidate]] | None = None,
) -> list[Candidate]:
    """Candidates for the results, for all that those read, and so on; earliest first.

    `known` has the candidates of values that need not be grown again.
    """
    candidates = list(given)
    waiting = [*values.results, *(v for c in candidates for v in (*c.inputs, *c.outputs))]
    seen = set()
    while waiting:
        value = waiting.pop()
        if value not in seen and value.op is not Op.INPUT and value.size:
            seen.add(value)
            found = (known or {}).get(value) or list(_rooted_at(value, values, kernels))
            waiting += (source for candidate in found for source in candidate.inputs)
            candidates += found
    return sorted(candidates, key=lambda candidate: candidate.position)


def _rooted_at(value: Node, values: Values, kernels: Kernels) -> Iterator[Candidate]:
    for way in (value, *values.other_forms.get(value, ())):
        if way.op is Op.CALL:
            found = [Candidate(way.inputs, (value,), (way,), None, is_greedy=True)]
        else:
            found = [
                _fused(values, kernels, region, is_greedy and way is value)
                for region, is_greedy in regions(values, value, way, kernels.most_arguments)
            ]
        for each in found:
            each.is_steady = value in values.steady
            each.covers = (
                each.members if way is value else values.between(each.inputs, each.outputs)
            )
            yield each


def _fused(values: Values, kernels: Kernels, region: Region, is_greedy: bool) -> Candidate:
    # Copied in the order of use, not of the trace, so that a layer is the same wherever it repeats.
    read, copies, inputs = set(region.inputs), dict[Node, Node](), list[Node]()

    def copied(node: Node) -> Node:
        if node not in copies:
            if node in read:
                inputs.append(node)
            copies[node] = node.over(() if node in read else tuple(map(copied, node.inputs)))
        return copies[node]

    roots = list(map(copied, (region.form, *region.outputs[1:])))
    # Only a product has a use for knowing that an operand is steady: it packs it once.
    product = next(filter(is_product, region.members), None)
    reused = values.reused_by(product) if product else ()
    packs = product and region.outputs[0] not in values.steady
    steady = [
        copies[value] for value in inputs if packs and (value in values.steady or value in reused)
    ]
    program = Program.capture([copies[value] for value in inputs], roots, steady=steady)
    layouts = tuple(values.layouts[value] for value in (*inputs, *region.outputs))
    piece, offsets = without_offsets(Piece(program, layouts), kernels.offset_bytes)
    return Candidate(
        tuple(inputs),
        region.outputs,
        region.members,
        kernels.of(piece),
        offsets,
        is_greedy=is_greedy,
        position=region.outputs[0].serial,
    )
