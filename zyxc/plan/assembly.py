"""From chosen kernels to an executable: where each value lives, and the steps that move it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from zyxc.backends.executable import Code, Executable, Form, Place, Routine, Setup, Step
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.plan import arena
from zyxc.plan.candidates import Candidate, Kernels
from zyxc.plan.fusion import is_product
from zyxc.plan.ordering import Task, in_order
from zyxc.plan.overlap import with_overlap
from zyxc.plan.values import AT_THE_END, Values
from zyxc.tune.tunable import Generated, Tunable


@dataclass
class Problem:
    """A program, and the value in the e-graph that stands for each of its inputs and results."""

    program: Program
    value_at: dict[int, Node]
    values: Values
    kernels: Kernels


def assemble(
    problem: Problem, chosen: Sequence[Candidate], routine_of: Callable[[Tunable], Routine]
) -> tuple[Executable, list[Candidate]]:
    """The executable, and its kernels in the order they run, added copies included."""
    assembly = _Assembly(problem, chosen)
    kernels = [task.action for task in assembly.tasks if isinstance(task.action, Candidate)]
    return assembly.executable(routine_of), kernels


class _Assembly:
    def __init__(self, problem: Problem, chosen: Sequence[Candidate]) -> None:
        self._problem = problem
        program, value_at = problem.program, problem.value_at
        self._inputs = [value_at[slot] for slot in range(program.input_count)]
        outputs = [value_at[at] for at in program.outputs]
        self._places = [Place("input", slot, _form(v)) for slot, v in enumerate(self._inputs)]
        for slot, at in enumerate(program.outputs):  # Its value may be the same bytes, unviewed.
            _, _, shape, dtype, _ = program.instructions[at]
            self._places.append(Place("output", slot, Form(shape, dtype)))
        self._buffers = {value: slot for slot, value in enumerate(self._inputs)}

        self._packed: dict[object, list[int]] = {}  # the workspaces that some packing filled
        self._writers: dict[Node, Task] = {}
        tasks = [self._task(candidate) for candidate in chosen]
        for check in program.checks:
            tasks.append(
                Task(check.failure, [value_at[at] for at in (check.failed, *check.details)])
            )
            tasks[-1].priority = tasks[-1].reads[0].serial
        updates = {}
        for slot, at in program.updates:
            state, value = self._inputs[slot], value_at[at]
            if value is not state and value.size:
                if value.op is Op.INPUT:  # It may itself be overwritten before it is read.
                    tasks.append(self._copy(value, None))
                    (value,) = tasks[-1].writes
                updates[state] = value
                self._try_in_place(state, value)
        taken = {value for task in tasks for value in task.overwrites.values()}
        # A host call takes its shapes from its buffers, and an output's may be a view's.
        on_host = {v for c in chosen if c.kernel is None for v in (*c.inputs, *c.outputs)}
        for buffer, value in enumerate(outputs, len(self._inputs)):
            is_own = value in self._writers and value not in problem.values.steady
            is_own &= value not in on_host or value.shape == self._places[buffer].form.shape
            if is_own and value not in taken and value not in self._buffers:
                self._buffers[value] = buffer
            elif value.size:
                tasks.append(self._copy(value, buffer))

        self.tasks = in_order(with_overlap(tasks))
        for task in self.tasks:
            for state, value in task.overwrites.items():
                self._buffers[value] = self._buffers[state]
                del updates[state]
        self.tasks += [self._copy(value, self._buffers[state]) for state, value in updates.items()]

    def _task(self, candidate: Candidate) -> Task:
        # A value that an earlier kernel already stores is written again to nowhere in particular.
        writes = [build.alias(v) if v in self._writers else v for v in candidate.outputs]
        # A product that ends in an optimizer's update should still run while its operands are warm.
        product = next(filter(is_product, candidate.members), None)
        priority = min(candidate.position, product.serial) if product else candidate.position
        task = Task(candidate, candidate.inputs, writes, priority)
        self._writers |= dict.fromkeys(writes, task)
        return task

    def _copy(self, value: Node, buffer: int | None) -> Task:
        copy = build.alias(value)
        if buffer is not None:
            self._buffers[copy] = buffer
        kernel = self._problem.kernels.copy(value)
        return Task(Candidate((value,), (copy,), (), kernel), [value], [copy], AT_THE_END)

    def _try_in_place(self, state: Node, value: Node) -> None:
        task = self._writers.get(value)
        if (
            task is None
            or value in task.overwrites.values()
            or not isinstance(task.action, Candidate)
        ):
            return
        kernel, reads = task.action.kernel, list(task.reads)
        is_shifted = dict(zip(reads, task.action.offsets, strict=False)).get(state)
        if kernel is None or task.action.is_steady or is_shifted:
            return
        if state not in reads or (
            isinstance(kernel, Generated)
            and kernel.generator.lowered.may_overwrite(
                reads.index(state), len(reads) + list(task.writes).index(value)
            )
        ):
            task.overwrites[state] = value

    def _buffer(self, value: Node) -> int:
        if value not in self._buffers:
            self._buffers[value] = self._temporary(_form(value))
        return self._buffers[value]

    def _temporary(self, form: Form) -> int:
        self._places.append(Place("arena", 0, form))
        return len(self._places) - 1

    def executable(self, routine_of: Callable[[Tunable], Routine]) -> Executable:
        steps: list[Step] = []
        setups = _Setups(len(self._inputs))
        steady = {self._buffer(value) for value in self._steady_values()}
        for task in self.tasks:
            buffers = tuple(map(self._buffer, (*task.reads, *task.writes)))
            if not isinstance(task.action, Candidate):
                steps.append(Step(task.action, buffers))
                continue
            for step in self._steps(task.action, buffers, routine_of):
                sources = [at for at in step.touched if at in buffers[: len(task.reads)]]
                is_packing = isinstance(step.action, Code) and step.action.is_steady
                if task.action.is_steady or (is_packing and steady.issuperset(sources)):
                    products = [at for at in step.touched if at not in sources]
                    setups.add(step, [at for at in sources if at in steady], products)
                else:
                    steps.append(step)
        groups = setups.finished()
        place = arena.place_apart if self._problem.kernels.binds_allocations else arena.place
        places, arena_bytes = _placed(self._places, groups, steps, setups.products, place)
        return Executable(places, groups, tuple(steps), arena_bytes)

    def _steady_values(self) -> set[Node]:
        return self._problem.values.steady & {value for task in self.tasks for value in task.reads}

    def _steps(
        self,
        candidate: Candidate,
        buffers: tuple[int, ...],
        routine_of: Callable[[Tunable], Routine],
    ) -> list[Step]:
        """A kernel's steps, less any packing that an earlier kernel did of the same operand."""
        if candidate.kernel is None:
            return [Step(candidate.members[0].attr, buffers)]
        codes, workspaces = routine_of(candidate.kernel)
        offsets = tuple(candidate.offsets)
        packing = tuple(
            (code, *Step(code, buffers).touched, *Step(code, offsets).touched)
            for code in codes
            if code.is_steady
        )
        is_packed = packing in self._packed
        own = [self._temporary(Form((each.nbytes,), DType.U8)) for each in workspaces]
        first = self._packed.setdefault(packing, own)
        spaces = [(first if each.is_steady else own)[at] for at, each in enumerate(workspaces)]
        if _copies_onto_itself(candidate, buffers):
            codes = codes[1:]
        wanted = (code for code in codes if not (is_packed and code.is_steady))
        return [Step(code, (*buffers, *spaces), offsets) for code in wanted]


def _copies_onto_itself(candidate: Candidate, buffers: Sequence[int]) -> bool:
    """A scatter first copies its base, which is no work when it overwrites that base in place."""
    kernel, inputs = candidate.kernel, buffers[: len(candidate.inputs)]
    output = buffers[len(inputs)]
    return (
        isinstance(kernel, Generated)
        and output in inputs
        and kernel.generator.lowered.starts_with_copy(inputs.index(output), len(inputs))
    )


class _Setups:
    """Steady steps, in groups that share no intermediate value and so can rerun apart."""

    def __init__(self, input_count: int) -> None:
        self.products: set[int] = set()
        self._input_count = input_count
        self._groups: list[tuple[set[int], list[Step]]] = []

    def add(self, step: Step, sources: Sequence[int], products: Sequence[int]) -> None:
        computed = {buffer for buffer in (*sources, *products) if buffer >= self._input_count}
        joined = [group for group in self._groups if computed & group[0]]
        self._groups = [group for group in self._groups if not computed & group[0]]
        buffers = {*sources, *products}.union(*(buffers for buffers, _ in joined))
        self._groups.append((buffers, [*(each for _, steps in joined for each in steps), step]))
        self.products.update(products)

    def finished(self) -> tuple[Setup, ...]:
        return tuple(
            Setup(tuple(sorted(b for b in buffers if b < self._input_count)), tuple(steps))
            for buffers, steps in self._groups
        )


def _placed(
    places: list[Place],
    setups: Sequence[Setup],
    steps: Sequence[Step],
    steady: set[int],
    place: Callable[[Sequence[arena.Life]], tuple[list[int], int]],
) -> tuple[tuple[Place, ...], int]:
    """The places with their offsets. What a setup leaves for the steps must outlast everything."""
    early = [step for setup in setups for step in setup.steps]
    spans: dict[int, tuple[int, int]] = {}
    for time, step in enumerate([*early, *steps]):
        for buffer in step.touched:
            if places[buffer].kind == "arena":
                lasts = buffer in steady and time >= len(early)
                first = spans.get(buffer, (time,))[0]
                spans[buffer] = (-1, AT_THE_END) if lasts else (first, time)
    lives = [arena.Life(*span, places[buffer].form.nbytes) for buffer, span in spans.items()]
    offsets, total = place(lives)
    moved = dict(zip(spans, offsets, strict=True))
    return tuple(p._replace(at=moved.get(buffer, p.at)) for buffer, p in enumerate(places)), total


def _form(value: Node) -> Form:
    return Form(value.shape, value.dtype)
