"""Assembling an executable from the chosen kernels: its steps, loops, prepacks and arena."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from zyxc.backends.executable import (
    Code,
    Executable,
    Jump,
    Place,
    PlaceKind,
    Prepack,
    Routine,
    Step,
)
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, Shape, TensorType
from zyxc.graph.ops import Op
from zyxc.graph.program import Control, Program
from zyxc.graph.transforms.indexed_scans import COUNTER
from zyxc.plan.extract.costs import Costs
from zyxc.plan.fusion.candidates import Candidate, KernelFactory
from zyxc.plan.lower import arena
from zyxc.plan.lower.ordering import Task
from zyxc.plan.lower.rematerialization import leaner_orders
from zyxc.plan.lower.tasks import Tasks
from zyxc.plan.subprograms.linking import Linked
from zyxc.plan.subprograms.loops import bodies_of
from zyxc.tune.tunable import Generated, Tunable

_Cursor: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
_Placer: TypeAlias = Callable[[Sequence[arena.LiveRange]], tuple[list[int], int]]


class Assembled(NamedTuple):
    executable: Executable
    kernels: list[Candidate]  # in the order that they run, added copies included
    owners: list[int]  # for each of the executable's steps, its kernel's place among those, or -1


def assemble(
    linked: Linked, kernels: KernelFactory, costs: Costs, budget: int | None = None
) -> Assembled:
    """Values are recomputed until the peak is within `budget`, or as low as that can get it."""
    count, total = linked.program.input_count, len(linked.program.outputs)
    tasks = Tasks(linked, kernels, range(count), range(count, count + total), budget is not None)
    place = arena.place if budget is None else arena.place_tightly
    place = place if kernels.has_views else arena.place_disjoint
    build = functools.partial(
        _assembled, linked, kernels, costs.routine, place, tasks, budget is None
    )
    best = build(tasks.ordered)
    if budget is None or best.executable.peak_bytes <= budget:
        return best
    saving = best.executable.peak_bytes - budget
    orders = leaner_orders(tasks.ordered, tasks.buffers, costs, saving)
    live, order = next(orders)
    wanted = live - saving
    for live, order in orders:
        if live <= wanted:
            if (excess := (found := build(order)).executable.peak_bytes - budget) <= 0:
                return found
            wanted = live - excess // 2 - 1  # The arena has gaps, which the next order may lack.
    return min(best, build(order), key=lambda each: each.executable.peak_bytes)


def _assembled(
    linked: Linked,
    kernels: KernelFactory,
    routine_of: Callable[[Tunable], Routine],
    place: _Placer,
    tasks: Tasks,
    may_merge: bool,  # That moves steps ahead, and so may take more memory.
    order: Sequence[Task],
) -> Assembled:
    program = linked.program
    shared = _Shared(kernels, routine_of, _Prepacks(program.input_count), set(program.invariant))
    shared.state = range(program.input_count) if may_merge else None
    for x in program.inputs:
        shared.add("input", x.shape, x.dtype, x.attr)
    for slot, at in enumerate(program.outputs):
        shared.add("output", *program.instructions[at][2:4], slot)
    steps = tuple(_Emitter(shared, linked).emit(tasks, order))
    unplaced = Executable(tuple(shared.places), shared.prepacks.finished(), steps, 0, program.sizes)
    owners = [shared.owners.get(id(step), (-1,))[0] for step in steps]
    return Assembled(_allocated(unplaced, shared.prepacks.outputs, place), shared.launched, owners)


@dataclasses.dataclass
class _Shared:
    """What a program and the bodies in it add to."""

    kernels: KernelFactory
    routine_of: Callable[[Tunable], Routine]
    prepacks: _Prepacks
    invariant: set[int]  # the buffers that keep their values from one replay to the next
    state: range | None = None  # the buffers that may be state, if steps may be merged
    places: list[Place] = dataclasses.field(default_factory=list)
    launched: list[Candidate] = dataclasses.field(default_factory=list)
    # By the `id` of a step, which is kept so that no merged step can get the same.
    owners: dict[int, tuple[int, Step]] = dataclasses.field(default_factory=dict)

    def add(self, kind: PlaceKind, shape: Shape, dtype: DType, at: int = 0) -> int:
        self.places.append(Place(kind, at, TensorType(shape, dtype)))
        return len(self.places) - 1


class _Emitter:
    """Writes the steps of a program, or of a body that runs `turns` times at one `site` in it."""

    def __init__(
        self, shared: _Shared, linked: Linked, site: Candidate | None = None, turns: int = 1
    ) -> None:
        self._shared, self._linked, self._site, self._turns = shared, linked, site, turns
        self._packed: dict[object, list[int]] = {}  # the workspaces that hold each packed operand
        self._steps: list[Step] = []
        self._loop_invariant: set[int] = set()
        self.preheader: list[Step] = []  # loop-invariant steps, to run before the first iteration

    def emit_body(self, inputs: Sequence[int], outputs: Sequence[int]) -> list[Step]:
        self._loop_invariant = {inputs[slot] for slot in self._linked.program.invariant}
        tasks = Tasks(self._linked, self._shared.kernels, inputs, outputs)
        return self.emit(tasks, tasks.ordered)

    def emit(self, tasks: Tasks, order: Sequence[Task]) -> list[Step]:
        buffers, done = dict(tasks.buffers), set[Candidate]()

        def buffer(value: Node) -> int:
            if value not in buffers:
                buffers[value] = self._shared.add("arena", value.shape, value.dtype)
            return buffers[value]

        straight = 0  # where the steps since the last loop or branch start
        for task in order:
            reads = list(map(buffer, task.reads))
            if not isinstance(task.action, Candidate):
                self._steps.append(Step(task.action, tuple(reads)))
            elif task.action.opaque_op is Op.CONTROL:
                used = tasks.results.get(task.writes[0], {})
                results = [
                    buffer(used[at]) if at in used else self._shared.add("arena", *each)
                    for at, each in enumerate(task.action.members[0].attr.result_types)
                ]
                self._merge(straight)
                self._control(task.action, reads, results)
                straight = len(self._steps)
            else:
                self._kernel(task.action, reads, list(map(buffer, task.writes)))
                self._shared.launched[-1].is_recomputed = task.action in done
                done.add(task.action)
        self._merge(straight)
        return self._steps

    def _merge(self, start: int) -> None:
        if (state := self._shared.state) is not None:
            self._steps[start:] = self._shared.kernels.merged(self._steps[start:], state)

    def _placed(self, candidate: Candidate, is_hoisted: bool = False) -> Candidate:
        """With how often it runs, and in a body, with the instruction of its outermost loop."""
        site = self._site
        placed = dataclasses.replace(candidate, runs=site.runs if site else 1)
        placed.runs *= 1 if is_hoisted else self._turns
        if site:
            placed.site, placed.locate = site.site, lambda _: site.site
        return placed

    def _kernel(self, candidate: Candidate, reads: Sequence[int], writes: Sequence[int]) -> None:
        shared, steps = self._shared, self._launches(candidate, (*reads, *writes))
        is_prepack = candidate.is_invariant and shared.invariant.issuperset(reads)
        is_hoisted = candidate.is_invariant and self._is_loop_invariant(reads)
        shared.launched.append(placed := self._placed(candidate, is_hoisted))
        placed.is_invariant, placed.runs = is_prepack, 1 if is_prepack else placed.runs
        for step in steps:
            shared.owners[id(step)] = len(shared.launched) - 1, step
            sources = [at for at in step.touched if at in reads]
            outputs = [at for at in step.touched if at not in sources]
            is_packing = isinstance(step.action, Code) and step.action.is_invariant
            if is_prepack or (is_packing and shared.invariant.issuperset(sources)):
                shared.prepacks.add(step, sources, outputs)
                shared.invariant.update(outputs)
            elif is_hoisted or (is_packing and self._is_loop_invariant(sources)):
                self.preheader.append(step)
                self._loop_invariant.update(outputs)
            else:
                self._steps.append(step)

    def _is_loop_invariant(self, buffers: Sequence[int]) -> bool:
        known = self._loop_invariant, self._shared.invariant
        return bool(self._site) and all(at in known[0] or at in known[1] for at in buffers)

    def _launches(self, candidate: Candidate, buffers: tuple[int, ...]) -> list[Step]:
        """A kernel's steps, without packing an operand that an earlier kernel has packed."""
        if candidate.kernel is None:
            return [Step(candidate.members[0].attr, buffers)]
        codes, workspaces = self._shared.routine_of(candidate.kernel)
        offsets = tuple(candidate.offsets)
        packing = tuple(
            (code, *Step(code, buffers).touched, *Step(code, offsets).touched)
            for code in codes
            if code.is_invariant
        )
        is_packed = packing in self._packed
        own = [self._shared.add("arena", (each.nbytes,), DType.U8) for each in workspaces]
        first = self._packed.setdefault(packing, own)
        spaces = [(first if each.is_invariant else own)[at] for at, each in enumerate(workspaces)]
        if _copies_onto_itself(candidate, buffers):
            codes = codes[1:]
        wanted = (code for code in codes if not (is_packed and code.is_invariant))
        return [Step(code, (*buffers, *spaces), offsets) for code in wanted]

    def _control(self, candidate: Candidate, operands: list[int], results: list[int]) -> None:
        control: Control = candidate.members[0].attr
        shared, count, site = self._shared, control.carry_count, self._placed(candidate)
        bodies = bodies_of(control, shared.kernels.has_views)

        def emitted(body: Program, inputs: Sequence[int], outputs: Sequence[int]) -> list[Step]:
            emitter = _Emitter(shared, self._linked.bodies[body], site, control.length)
            steps = emitter.emit_body(inputs, outputs)
            self._steps += emitter.preheader
            return steps

        if control.kind == "cond":
            then, otherwise = (emitted(body, operands, results) for body in bodies)
            skip = Step(Jump(len(then) + 1), (operands[0],))
            self._steps += [skip, *then, Step(Jump(len(otherwise)), ()), *otherwise]
            return
        for value, first, carry in zip(candidate.inputs[:count], operands, results, strict=False):
            if value.size:
                self._kernel(shared.kernels.copy(value), [first], [carry])
        rest, carries = operands[count:], results[:count]
        if control.kind == "while":
            steps = emitted(bodies[0], [*carries, *rest], [])
            leave = Step(Jump(len(steps) + 1), (carries[0],))
            self._steps += [leave, *steps, Step(Jump(-len(steps) - 2), ())]
            return
        if shared.kernels.has_views:
            split = control.sequence_count
            views, cursor = self._views(control, [*rest[:split], *results[count:]])
            steps = emitted(bodies[0], [*carries, *views[:split], *rest[split:]], views[split:])
        else:
            # An iteration writes only one row of a stack, so the jumps keep the others alive.
            counter, cursor = shared.add("arena", (), COUNTER), (tuple(results[count:]), ())
            self._kernel(shared.kernels.zero(COUNTER), [], [counter])
            steps = emitted(bodies[0], [*results, counter, *rest], [])
        begin, again = (Jump(distance, control.length) for distance in (0, -len(steps) - 1))
        self._steps += [Step(begin, *cursor), *steps, Step(again, *cursor)]

    def _views(self, control: Control, bases: Sequence[int]) -> tuple[list[int], _Cursor]:
        """A view of one element of each base, and the operands of the jumps that move them."""
        buffers, offsets = [self._shared.add("arena", (), DType.I64)], [0]
        for base in bases:
            shape, dtype = self._shared.places[base].type
            stride = TensorType(shape, dtype).nbytes // control.length
            buffers += [self._shared.add("view", shape[1:], dtype), base]
            offsets += [-stride, (control.length - 1) * stride] if control.reverse else [stride, 0]
        return buffers[1::2], (tuple(buffers), tuple(offsets))


def _copies_onto_itself(candidate: Candidate, buffers: Sequence[int]) -> bool:
    """A scatter first copies its base, which is no work when it overwrites that base in place."""
    kernel, inputs = candidate.kernel, buffers[: len(candidate.inputs)]
    output = buffers[len(inputs)]
    return (
        isinstance(kernel, Generated)
        and output in inputs
        and kernel.generator.lowered.starts_with_copy(inputs.index(output), len(inputs))
    )


class _Prepacks:
    """Invariant steps, in groups that share no intermediate value and so rerun independently."""

    def __init__(self, input_count: int) -> None:
        self.outputs: set[int] = set()
        self._input_count = input_count
        self._groups: list[tuple[set[int], list[Step]]] = []

    def add(self, step: Step, sources: Sequence[int], outputs: Sequence[int]) -> None:
        computed = {buffer for buffer in (*sources, *outputs) if buffer >= self._input_count}
        joined = [group for group in self._groups if computed & group[0]]
        self._groups = [group for group in self._groups if not computed & group[0]]
        buffers = {*sources, *outputs}.union(*(buffers for buffers, _ in joined))
        self._groups.append((buffers, [*(each for _, steps in joined for each in steps), step]))
        self.outputs.update(outputs)

    def finished(self) -> tuple[Prepack, ...]:
        return tuple(
            Prepack(tuple(sorted(b for b in buffers if b < self._input_count)), tuple(steps))
            for buffers, steps in self._groups
        )


def _allocated(executable: Executable, invariant: set[int], place: _Placer) -> Executable:
    """Assign arena offsets. A prepack's output that the steps read is live throughout."""
    every, places = executable.all_steps, list(executable.places)
    jumps = ((at, x.action.distance) for at, x in enumerate(every) if isinstance(x.action, Jump))
    loops = [(at + distance + 1, at) for at, distance in jumps if distance < 0]
    kept, transient = dict[int, arena.LiveRange](), dict[int, arena.LiveRange]()
    for buffer, (first, last) in arena.live_ranges((x.touched for x in every), loops).items():
        kind, nbytes = places[buffer].kind, places[buffer].type.nbytes
        if kind == "arena" and buffer in invariant and last >= len(every) - len(executable.steps):
            kept[buffer] = arena.LiveRange(0, 0, nbytes)
        elif kind == "arena":
            transient[buffer] = arena.LiveRange(first, last, nbytes)
    ends = [0]
    for ranges in (kept, transient):
        offsets, total = place(list(ranges.values()))
        for buffer, offset in zip(ranges, offsets, strict=True):
            places[buffer] = places[buffer]._replace(at=ends[-1] + offset)
        ends.append(ends[-1] + total)
    return dataclasses.replace(
        executable, places=tuple(places), kept_bytes=ends[1], arena_bytes=ends[2]
    )
