"""Candidates: the kernels that extraction chooses among."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from zyxc.backends.executable import Step
from zyxc.backends.protocol import Backend
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.host.collectives import is_collective
from zyxc.graph.node import Node, ancestors, constant, type_text
from zyxc.graph.ops import LEAVES, OPAQUE, VIEWS, Op
from zyxc.graph.program import Program
from zyxc.graph.sizes.masks import Limits
from zyxc.kernel.generator import Allowed
from zyxc.kernel.lower.fused_op import FusedOp, without_offsets
from zyxc.kernel.lower.indexing import Layout
from zyxc.kernel.tiled.axes import STAGE_OPS
from zyxc.plan.fusion.regions import Region, is_matmul, regions
from zyxc.plan.fusion.values import Values
from zyxc.stopwatch import stage
from zyxc.tune.tunable import Generated, Tunable

_OPS_IN_A_NAME = 5


@dataclass(eq=False)
class Candidate:
    """A kernel or host call, with the values it reads and stores, at `position` in trace order."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    members: tuple[Node, ...]  # all that it computes, latest first
    kernel: Tunable | None  # None for a host routine, a loop or a branch, or one of its results
    offsets: Sequence[int] = ()  # bytes into each input at which its argument starts
    is_invariant: bool = False
    is_greedy: bool = False
    has_other_layouts: bool = False  # than `Values` gives its inputs and outputs
    covers: Sequence[Node] = ()  # the values that no other kernel has to compute, given this one
    pattern: str | None = None
    position: int = -1  # by default, that of its last output
    priority: int = -1  # where it would rather run
    runs: int = 1  # in each replay
    # Once it is linked: the candidate that was chosen for all copies of its block, the position in
    # the whole program of each instruction of that block, and that of its own.
    template: Candidate | None = None
    locate: Callable[[int], int] = int
    site: int = 0
    is_recomputed: bool = False  # It has run before in the same replay.

    def __post_init__(self) -> None:
        if self.position < 0:
            self.position = max(value.serial for value in self.outputs)
        if self.priority < 0:
            # A gradient with an optimizer's update as its epilogue runs while its operands are in
            # cache, and so does not keep them alive.
            sums = (each for each in self.members if each.op in (Op.REDUCE, Op.CONTRACT))
            anchor = next(filter(is_matmul, self.members), None) or next(sums, None)
            self.priority = min(self.position, anchor.serial) if anchor else self.position

    @property
    def opaque_op(self) -> Op | None:
        return None if self.kernel else self.members[0].op

    @property
    def is_tiled(self) -> bool:
        return bool(self.kernel and self.kernel.fused_op.is_tiled)

    @property
    def generator(self) -> str:
        """Its name, unless it is the backend's own."""
        return self.kernel.generator.name if isinstance(self.kernel, Generated) else ""

    @property
    def layouts(self) -> dict[Node, Layout]:
        """Of its inputs and outputs. Those of a host routine or a loop are always row-major."""
        given = self.kernel.fused_op.layouts if self.kernel else ()
        return dict(zip((*self.inputs, *self.outputs), given, strict=False))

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
        return f"{what} {type_text(self.outputs[0].shape, self.outputs[0].dtype)}"


class KernelFactory:
    """Makes generated kernels, one object for each distinct fused op and generator."""

    def __init__(self, backend: Backend, allowed: Allowed) -> None:
        self._backend, self._allowed = backend, allowed
        self._known: dict[FusedOp, list[Generated]] = {}
        self.has_views, self.lanes, self.offset_bytes, self.max_arguments = backend.traits
        self.is_partial = backend.is_partial

    def all_of(self, fused_op: FusedOp) -> list[Generated]:
        """That of the backend's own generator comes first."""
        if fused_op not in self._known:
            generators = self._backend.generators(fused_op, self._allowed)
            self._known[fused_op] = [Generated(each, self._backend) for each in generators]
        return self._known[fused_op]

    def of(self, fused_op: FusedOp) -> Generated:
        return self.all_of(fused_op)[0]

    def merged(self, steps: Sequence[Step], inputs: Container[int]) -> list[Step]:
        return self._backend.merged(steps, inputs, self._allowed)

    def copy(self, value: Node) -> Candidate:
        source = build.placeholder(0, (value.size,), value.dtype)
        kernel = self.of(FusedOp(Program.capture([source], [source]), ((0,), (0,))))
        return Candidate((value,), (build.alias(value),), (), kernel)

    def zero(self, dtype: DType) -> Candidate:
        value = constant(0, (1,), dtype)
        return Candidate((), (value,), (), self.of(FusedOp(Program.capture([], [value]), ((0,),))))


@stage("fuse")
def find_candidates(
    values: Values,
    kernels: KernelFactory,
    given: Iterable[Candidate] = (),
    known: Mapping[Node, Sequence[Candidate]] | None = None,
) -> list[Candidate]:
    """Candidates for the results and, transitively, for their inputs; earliest first.

    `known` has the candidates of values whose regions need not be grown again.
    """
    candidates = [*given, *_tiled(values, kernels)]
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


def _rooted_at(value: Node, values: Values, kernels: KernelFactory) -> Iterator[Candidate]:
    for enode in (value, *values.other_enodes.get(value, ())):
        if enode.op in OPAQUE:
            found = [Candidate(enode.inputs, (value,), (enode,), None, is_greedy=True)]
        else:
            found = [
                each
                for region, is_greedy in regions(values, value, enode, kernels.max_arguments)
                for each in _fused(values, kernels, region, is_greedy and enode is value)
            ]
        for each in found:
            each.is_invariant = value in values.invariant
            each.covers = (
                each.members if enode is value else values.between(each.inputs, each.outputs)
            )
            yield each


def _tiled(values: Values, kernels: KernelFactory) -> Iterator[Candidate]:
    for given, outputs in values.tiled_regions:
        inputs = _behind_masks(values, given)
        members = [x for x in ancestors(outputs, inputs.__contains__) if x not in inputs]
        # Blocks that only keep rows in cache suit the bound, and not the live rows.
        largest = max(x.nbytes for x in members if x.op in STAGE_OPS)
        saves_memory = largest > 2 * max(x.nbytes for x in (*inputs, *outputs))
        suits = values.live.keys().isdisjoint(members) or (
            saves_memory and not is_chain(members, outputs)
        )
        if values.invariant.isdisjoint(outputs) and suits:
            prepacked = values.prepacked(inputs, members)
            fused_op, inputs = _fused_op(values, kernels, inputs, outputs, outputs, prepacked)
            covers = values.between(inputs, outputs)  # Not what it only computes again.
            for kernel in kernels.all_of(replace(fused_op, is_tiled=True)):
                if kernel.generator.is_applicable:
                    yield Candidate(inputs, outputs, tuple(members[::-1]), kernel, covers=covers)


def is_chain(members: Iterable[Node], outputs: Container[Node]) -> bool:
    """Whether a tiled kernel is only matmuls, and perhaps sums such as a bias's gradient."""
    return all(node in outputs for node in members if node.op is Op.REDUCE)


def _behind_masks(values: Values, inputs: Sequence[Node]) -> tuple[Node, ...]:
    """A kernel takes in the masks around its inputs, which become the ends of its loops."""
    masks = values.masks

    def is_stored(node: Node) -> bool:
        is_view = node.op in VIEWS - {Op.PAD} and node not in inputs
        is_formula = node in values.free and (node in masks.varying or node not in inputs)
        return not (is_view or is_formula or node in masks.limit or node in values.inlined)

    return tuple(filter(is_stored, ancestors(inputs, is_stored)))


def _fused_op(
    values: Values,
    kernels: KernelFactory,
    read: Iterable[Node],
    roots: Sequence[Node],
    outputs: Sequence[Node],
    invariant: Container[Node],
) -> tuple[FusedOp, tuple[Node, ...]]:
    """What computes `outputs` by the e-nodes `roots` from those `read`, and its inputs in order."""
    # Copy in order of use, not trace order, so that repeated layers give equal fused ops.
    read, copies, inputs = set(read), dict[Node, Node](), list[Node]()
    masks = values.masks

    def copied(node: Node) -> Node:
        if node not in copies:
            if node in read:
                inputs.append(node)
                copies[node] = node.with_inputs(())
            elif node in masks.unused:
                copies[node] = copied(node.inputs[1])
            else:
                copies[node] = node.with_inputs(tuple(map(copied, node.inputs)))
        return copies[node]

    results = list(map(copied, roots))
    for size in (limit.size for value in outputs for limit in values.live.get(value, ())):
        if len(inputs) + len(outputs) + 1 < kernels.max_arguments:
            read.add(size)
            copied(size)
    given = [copies[value] for value in inputs]
    program = Program.capture(
        given, results, invariant=[copies[x] for x in inputs if x in invariant]
    )
    if sizes := {value: slot for slot, value in enumerate(inputs) if value in masks.sizes}:
        live: dict[int, Limits] = {}
        for at, value in zip(program.outputs, outputs, strict=True):
            known = (limit for limit in values.live.get(value, ()) if limit.size in sizes)
            own = sorted(limit._replace(size=sizes[limit.size]) for limit in known)
            live[at] = tuple(limit for limit in live.get(at, own) if limit in own)
        bounds = tuple((slot, masks.sizes[value]) for value, slot in sizes.items())
        program = replace(program, sizes=bounds, live=tuple(live.items()))
    layouts = tuple(values.layouts[value] for value in (*inputs, *outputs))
    return FusedOp(program, layouts), tuple(inputs)


def _fused(
    values: Values, kernels: KernelFactory, region: Region, is_greedy: bool
) -> Iterator[Candidate]:
    # Only matmuls and convolutions mark operands as invariant, so that they can prepack them.
    matmul = next(filter(is_matmul, region.members), None)
    is_convolution = {Op.CONTRACT, Op.WINDOW} <= {member.op for member in region.members}
    invariant: set[Node] = set()
    if (matmul or is_convolution) and region.outputs[0] not in values.invariant:
        invariant = values.prepacked(region.inputs, region.members)
        invariant |= values.reused_by(matmul) if matmul else set()
    roots = (region.enode, *region.outputs[1:])
    fused_op, inputs = _fused_op(values, kernels, region.inputs, roots, region.outputs, invariant)
    fused_op, offsets = without_offsets(fused_op, kernels.offset_bytes)
    for number, kernel in enumerate(kernels.all_of(fused_op)):
        yield Candidate(
            inputs,
            region.outputs,
            region.members,
            kernel,
            offsets,
            is_greedy=is_greedy and not number,
            position=region.outputs[0].serial,
        )
