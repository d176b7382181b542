"""Collecting the `Explanation` of a plan that the search has just found."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from zyxc.backends.executable import WAIT, Executable, Jump
from zyxc.graph.node import Node, type_text
from zyxc.graph.ops import ELEMENTWISE, LEAVES, VIEWS, Failure, Op
from zyxc.kernel.cpu.target import traffic
from zyxc.kernel.ir.computation import Apply, Reduce
from zyxc.kernel.ir.index import volume
from zyxc.plan.explain.explanation import ArenaBuffer, Explanation, KernelInfo, UnusedCandidate
from zyxc.plan.extract.costs import Costs
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.fusion.saturated import SaturatedProgram
from zyxc.tune.tunable import Generated

_MAX_UNUSED = 6
_OPS_SHOWN = 5
_REDUCTIONS = {Op.ADD: "sum", Op.MUL: "prod", Op.MAX: "amax", Op.MIN: "amin"}
_NO_WORK = LEAVES | VIEWS


def explain(
    saturated: SaturatedProgram,
    candidates: Sequence[Candidate],
    launched: Sequence[Candidate],
    costs: Costs,
    executable: Executable,
) -> Explanation:
    """`launched` are the executable's kernels as they run."""
    kernels = sorted(launched, key=lambda kernel: kernel.is_invariant)
    numbers = {kernel: number for number, kernel in enumerate(kernels)}
    producers = {value: numbers[each] for each in reversed(launched) for value in each.outputs}
    # What is the same in each copy of a block is worked out once, on the chosen candidates.
    templates = list(dict.fromkeys(kernel.template or kernel for kernel in launched))
    stored_by = {value: each for each in reversed(templates) for value in each.outputs}
    unused = _UnusedCandidates(candidates, stored_by, costs)
    moved = functools.cache(lambda kernel: sum(map(traffic, kernel.generator.lowered.computations)))
    in_loops = functools.cache(_flop_in_loops)
    own = _instructions(saturated, templates, stored_by)
    copies: dict[Candidate, list[int]] = {}
    for number, kernel in enumerate(kernels):
        copies.setdefault(kernel.template or kernel, []).append(number)

    def infos_of(template: Candidate) -> Iterator[tuple[int, KernelInfo]]:
        kernel, description = template.kernel, _description(template)
        flop, others = _flop_of(template, in_loops), unused.of(template)
        nbytes = sum(value.nbytes for value in (*template.inputs, *template.outputs))
        nbytes = (moved(kernel) if isinstance(kernel, Generated) else 0) or nbytes
        for copy, number in enumerate(copies[template]):
            each = kernels[number]
            yield (
                number,
                KernelInfo(
                    kernel.key if kernel else None,
                    description,
                    list(dict.fromkeys(map(each.locate, own[template]))),
                    sorted({producers[value] for value in each.inputs if value in producers}),
                    flop * each.runs,
                    nbytes * each.runs,
                    [
                        other._replace(
                            seconds=other.seconds and other.seconds * each.runs,
                            extra_seconds=other.extra_seconds * each.runs,
                            absorbs=sorted(copies[x][copy % len(copies[x])] for x in absorbed),
                        )
                        for other, absorbed in others
                    ],
                ),
            )

    infos = [info for _, info in sorted(itertools.chain.from_iterable(map(infos_of, templates)))]
    # A kernel added by a rewrite takes its consumer's instructions, and a copy its producer's.
    for number in sorted(range(len(kernels)), key=lambda number: -kernels[number].position):
        for producer in infos[number].producers:
            theirs, ours = infos[producer].instructions, infos[number].instructions
            theirs[:], ours[:] = theirs or ours, ours or theirs
    return Explanation(saturated.alternatives.report, infos, _arena_buffers(executable))


def _description(kernel: Candidate) -> str:
    """Such as "matmul 64×784×128 + add, relu" or "exp, sum F32[64]"."""
    members = [node for node in reversed(kernel.members) if node.op not in _NO_WORK]
    if kernel.pattern or not kernel.kernel or not members:
        return kernel.name
    ops = list(dict.fromkeys(_op_name(node) for node in members if node.op is not Op.CONTRACT))
    shown = ", ".join(ops[:_OPS_SHOWN]) + (", …" if len(ops) > _OPS_SHOWN else "")
    has_window = any(node.op is Op.WINDOW for node in kernel.members)
    kind = "conv" if has_window else "matmul"
    contractions = [f"{kind} {_sizes(node)}" for node in members if node.op is Op.CONTRACT]
    if contractions:
        tiled = "tiled " if kernel.is_tiled else ""
        return tiled + " + ".join(filter(None, [*dict.fromkeys(contractions), shown]))
    return f"{shown} {type_text(kernel.outputs[0].shape, kernel.outputs[0].dtype)}"


def _op_name(node: Node) -> str:
    if node.op is Op.REDUCE:
        return _REDUCTIONS[node.attr.combine]
    if node.op is Op.MAX and any(each.op is Op.CONSTANT and not each.attr for each in node.inputs):
        return "relu"
    return node.op.name.lower()


def _sizes(contraction: Node) -> str:
    """M×K×N, after the size of the batch if there is one."""
    left, right = (
        dict(zip(labels, operand.shape, strict=True))
        for labels, operand in zip(contraction.attr, contraction.inputs, strict=True)
    )
    batch = math.prod(size for label, size in left.items() if label in right and label >= 0)
    m = math.prod(size for label, size in left.items() if label not in right)
    k = math.prod(size for label, size in left.items() if label < 0)
    n = math.prod(size for label, size in right.items() if label not in left)
    return f"{batch}×{m}×{k}×{n}" if batch > 1 else f"{m}×{k}×{n}"


def _flop_of(candidate: Candidate, in_loops: Callable[[Generated], int]) -> int:
    """For a sliced value only the slice counts, and recomputed values count once."""
    traced, kernel = sum(map(_flop, candidate.members)), candidate.kernel
    return min(traced, in_loops(kernel) or traced) if isinstance(kernel, Generated) else traced


def _flop(node: Node) -> int:
    """A multiply-add counts as two, and any other operation on a float as one."""
    if not node.inputs or not node.inputs[-1].dtype.is_float:
        return 0
    if node.op is Op.CONTRACT:
        left = zip(node.attr.left, node.inputs[0].shape, strict=True)
        return 2 * node.size * math.prod(size for label, size in left if label < 0)
    if node.op in (Op.REDUCE, Op.SCAN, Op.SCATTER):
        return node.inputs[-1].size
    return node.size if node.op in ELEMENTWISE else 0


def _flop_in_loops(kernel: Generated) -> int:
    flop = 0
    for computation in kernel.generator.lowered.computations:
        for each in computation.expressions:
            if isinstance(each, Apply) and each.operands[-1].dtype.is_float:
                flop += volume(each.axes)
            elif isinstance(each, Reduce) and each.dtype.is_float:
                flop += len(each.factors) * volume(each.axes | each.reduction_axes)
    return flop


def _instructions(
    saturated: SaturatedProgram, kernels: Sequence[Candidate], stored_by: Mapping[Node, Candidate]
) -> dict[Candidate, list[int]]:
    """For each kernel, the positions of the instructions of its part that it implements."""
    computing: dict[Node, set[Candidate]] = {}
    for kernel in kernels:
        for value in (*kernel.members, *kernel.outputs):
            computing.setdefault(value, set()).add(kernel)
    found: dict[Candidate, list[int]] = {kernel: [] for kernel in kernels}
    # An instruction that was rewritten away belongs to the kernels that compute its users.
    of_users: dict[Node, set[Candidate]] = {}
    for at, node in reversed([each for part in saturated.parts for each in enumerate(part.nodes)]):
        value = saturated.alternatives.canonical.get(node, node)
        owners = computing.get(value) or of_users.get(node, set())
        if node.op in (Op.CONTROL, Op.RESULT):
            continue
        for source in node.inputs:
            of_users.setdefault(source, set()).update(owners)
        for kernel in owners:
            if node.op not in _NO_WORK or stored_by.get(value) is kernel:
                found[kernel].insert(0, at)
    return found


class _UnusedCandidates:
    def __init__(
        self, candidates: Sequence[Candidate], producers: Mapping[Node, Candidate], costs: Costs
    ) -> None:
        self._producers = producers
        self._costs = costs
        self._for_value: dict[Node, list[Candidate]] = {}
        # The fastest way to add each value to the plan, counting shared work each time.
        self._fastest: dict[Node, tuple[float, Candidate]] = {}
        for candidate in candidates:
            root = candidate.outputs[0]
            self._for_value.setdefault(root, []).append(candidate)
            if candidate.opaque_op in (Op.CONTROL, Op.RESULT):
                continue
            missing = (value for value in candidate.inputs if value not in producers)
            before = sum(self._fastest[value][0] for value in missing if value in self._fastest)
            seconds = before + self._seconds(candidate)
            if root not in self._fastest or seconds < self._fastest[root][0]:
                self._fastest[root] = seconds, candidate

    def _seconds(self, candidate: Candidate) -> float:
        return 0.0 if candidate.is_invariant else self._costs.of_candidate(candidate).seconds

    def of(self, kernel: Candidate) -> list[tuple[UnusedCandidate, set[Candidate]]]:
        """The fastest few, each with the chosen kernels that it absorbs."""
        others = (each for each in self._for_value.get(kernel.outputs[0], ()) if each is not kernel)
        unused = [self._describe(other, kernel) for other in others]
        unused.sort(key=lambda each: (each[0].seconds or math.inf) + each[0].extra_seconds)
        return unused[:_MAX_UNUSED]

    def _describe(
        self, other: Candidate, kernel: Candidate
    ) -> tuple[UnusedCandidate, set[Candidate]]:
        cost, extra_kernels = self._costs.of_candidate(other), self._extra_kernels(other, kernel)
        extra_seconds = sum(map(self._seconds, extra_kernels))
        is_usable = math.isfinite(cost.seconds + extra_seconds)
        absorbed = set(other.covers).difference(kernel.covers, kernel.outputs)
        return UnusedCandidate(
            _description(other),
            cost.seconds if is_usable else None,
            cost.measured,
            len(extra_kernels),
            extra_seconds if is_usable else 0.0,
            [],
        ), {self._producers[value] for value in absorbed if value in self._producers}

    def _extra_kernels(self, other: Candidate, kernel: Candidate) -> list[Candidate]:
        """The kernels that the plan would also need if `other` replaced `kernel`."""
        added, given = [], set(other.outputs)
        waiting = [*other.inputs, *kernel.outputs]
        for value in waiting:
            is_stored = value in given or (value in self._producers and value not in kernel.outputs)
            if not is_stored and value in self._fastest:
                _, provider = self._fastest[value]
                added.append(provider)
                given.update(provider.outputs)
                waiting += provider.inputs
        return added


def _arena_buffers(executable: Executable) -> list[ArenaBuffer]:
    steps = (step for step in executable.steps if not isinstance(step.action, Failure | Jump))
    steps = (step for step in steps if step.action != WAIT)
    spans: dict[int, tuple[int, int]] = {}
    number = 0
    # The steps of one kernel are all given the same buffers.
    for number, (_, group) in enumerate(itertools.groupby(steps, lambda step: step.buffers)):
        for buffer in (buffer for step in group for buffer in step.touched):
            spans[buffer] = spans.get(buffer, (number,))[0], number
    kept = {at for prepack in executable.prepacks for step in prepack.steps for at in step.touched}
    return [
        ArenaBuffer(
            *((0, number) if buffer in kept else span), place.at, place.type.nbytes, buffer in kept
        )
        for buffer, span in spans.items()
        if (place := executable.places[buffer]).kind == "arena"
    ]
