"""The loop over a tiled kernel's blocks, with the loop nests of its stages inside."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.cpu.target import Target
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.computation import Apply, Computation, Element, Expression, Literal, Output
from zyxc.kernel.ir.index import ZERO, Index, Parameter, Variable, ceil_div, unravel, volume
from zyxc.kernel.ir.loops import (
    Access,
    Buffer,
    Function,
    Kind,
    Statement,
    with_buffers,
)
from zyxc.kernel.ir.loops import Loop as LoopStatement
from zyxc.kernel.loop_nests import Share, live_unravel, live_volume, tasks
from zyxc.kernel.template import CpuTemplate, LoopModule, Schedule, Template
from zyxc.kernel.tiled.lowering import Loop, LoweredBlock, Step

_VISIBLE_SHARE = 0.6  # of the columns, under a mask that is a formula, such as a causal one


class _Blocks:
    def __init__(self, lowered: LoweredBlock, loop: Loop) -> None:
        self._lowered, self._loop = lowered, loop
        self._count = volume(cut.number for cut in loop.blocks)
        self._inner = [*lowered.per_block, *lowered.check, *lowered.accumulate]
        self._templates: dict[Step, Template] = {}
        self._copies = 1  # of each tile

    @property
    def matmuls(self) -> list[Template]:
        templates = (self._templates[step] for step in self._inner)
        return [each for each in templates if each.name.endswith("contraction")]

    @property
    def nbytes(self) -> int:
        """Of all tiles and partial sums."""
        tiles, shared = (
            sum(x.nbytes for x in xs) for xs in (self._lowered.tiles, self._lowered.workspaces)
        )
        return shared + tiles * self._copies

    @property
    def most_arguments(self) -> int:
        """Of any function, which may also take the counter and a workspace of its own."""
        return 2 + max(len(step.computation.buffers) for step in self._inner)

    def _schedule(self, step: Step, choices: Sequence[int]) -> Schedule:
        template = self._templates[step]
        chosen = dict(zip(self.matmuls, choices, strict=False))
        return template.default_schedules[chosen.get(template, 0)]

    def _seconds(self, steps: Iterable[Step], choices: Sequence[int]) -> float:
        return sum(self._templates[step].seconds(self._schedule(step, choices)) for step in steps)

    def _functions(
        self, steps: Iterable[Step], choices: Sequence[int], module: LoopModule
    ) -> Iterator[Function]:
        """Those that are invariant, which pack weights, go to `module` instead."""
        for step in steps:
            own = LoopModule()
            self._templates[step].build(self._schedule(step, choices), own)
            moved = dict(step.moved)
            for each in own.workspaces:
                moved[each] = replace(each, name=f"{each.name}{len(module.workspaces)}")
                module.workspaces.append(moved[each])
            for function in own.functions:
                function.body = with_buffers(function.body, moved)
                function.is_invariant |= step.is_invariant
                if function.is_invariant:
                    module.functions.append(function)
                else:
                    yield function


def _set_numbers(
    builder: Builder, numbers: Sequence[Parameter], at: Mapping[Variable, Index]
) -> None:
    for number in numbers:
        builder.set(number, builder.index(at[number], DType.I32))


class SharedBlocks(_Blocks):
    """All threads run each stage together. The functions repeat, and read a counter."""

    def __init__(
        self, lowered: LoweredBlock, loop: Loop, template_for: Callable[[Computation], Template]
    ) -> None:
        super().__init__(lowered, loop)
        self._counter = lowered.workspace("counter", DType.I32, 1)
        count = Element(DType.I32, self._counter, ZERO)
        values: list[Expression] = [Literal(DType.I32, 0)]
        values.append(Apply(DType.I32, Op.ADD, (count, Literal(DType.I32, 1))))
        reset, tick = (Step(Computation((), (), (Output(count, each),))) for each in values)
        self._first, self._inner = [reset, *lowered.per_task], [*self._inner, tick]
        for step in (*self._first, *self._inner, *lowered.after):
            self._templates[step] = template_for(step.computation)

    def seconds(self, choices: Sequence[int]) -> float:
        once = self._seconds([*self._first, *self._lowered.after], choices)
        return once + self._count * self._seconds(self._inner, choices)

    def build(self, choices: Sequence[int], module: LoopModule) -> None:
        module.workspaces += [*self._lowered.workspaces, *self._lowered.tiles]
        first, inner, last = (
            list(self._functions(steps, choices, module))
            for steps in (self._first, self._inner, self._lowered.after)
        )
        for function in inner[:-1] if self._count > 1 else ():
            builder, counter = Builder(), Parameter("turn", self._count)
            builder.set(counter, builder.load(Access(self._counter, ZERO)))
            numbers = [cut.number for cut in self._loop.blocks]
            _set_numbers(builder, numbers, unravel(counter.index, numbers))
            function.body[:0] = builder.function.body
        module.functions += [*first, *(inner * self._count)[:-1], *last]


class PrivateBlocks(_Blocks):
    """Each thread runs every stage of its own blocks, on tiles in its own cache."""

    def __init__(
        self,
        lowered: LoweredBlock,
        loop: Loop,
        target: Target,
        template_for: Callable[[Computation, Target], Template],
    ) -> None:
        super().__init__(lowered, loop)
        self._target, self._copies = target, target.threads
        self._tasks = [*(cut.number for cut in loop.tasks), loop.part]
        for step in (*lowered.before, *lowered.after):
            self._templates[step] = template_for(step.computation, target)
        for step in (*lowered.per_task, *self._inner):
            self._templates[step] = template_for(step.computation, replace(target, threads=1))
            if isinstance(template := self._templates[step], CpuTemplate):
                template.cached = set(self._cached(step) if step in self._inner else ())

    def _cached(self, step: Step) -> Iterator[Buffer]:
        """Tiles, and what every block of a task reads, unless they are far too large."""
        numbers = {cut.number for cut in self._loop.blocks}
        for each in step.computation.accesses:
            fits = volume(each.axes) * each.dtype.itemsize <= 2 * self._target.level2_bytes
            if fits and numbers.isdisjoint(each.index.variables):
                yield each.buffer

    def _schedule(self, step: Step, choices: Sequence[int]) -> Schedule:
        schedule, template = super()._schedule(step, choices), self._templates[step]
        if self._loop.lanes and step.moved and template.name == "rows" and step in self._inner:
            # With all rows in one iteration, what belongs to a row stays in registers.
            return template.canonicalize(schedule | {"unroll": 4}) or schedule
        return schedule

    def seconds(self, choices: Sequence[int]) -> float:
        lowered, threads = self._lowered, self._target.threads
        before = [step for step in lowered.before if not step.is_invariant]
        share = _VISIBLE_SHARE if len(before) < len(lowered.before) and self._count > 1 else 1
        block = sum(
            self._seconds([x], choices) * (share if x.is_trimmed else 1) for x in self._inner
        )
        task = self._seconds(lowered.per_task, choices)
        task += ceil_div(self._count, self._loop.part.extent) * block
        launch = self._target.seconds(0, 0, threads)
        once = launch + self._seconds([*before, *lowered.after], choices)
        return once + ceil_div(volume(self._tasks), threads) * task

    def build(self, choices: Sequence[int], module: LoopModule) -> None:
        lowered, builder = self._lowered, Builder(self._target.threads)
        module.workspaces += lowered.workspaces
        module.functions += list(self._functions(lowered.before, choices, module))
        scratch: dict[tuple[str, DType], list[Buffer]] = {}

        def inline(steps: Iterable[Step]) -> None:
            for function in self._functions(steps, choices, module):
                for each in function.locals:
                    scratch.setdefault((each.name, each.dtype), []).append(each)
                for statement in function.body:
                    builder.emit(_serial(statement))

        numbers = [cut.number for cut in self._loop.blocks]
        counts: dict[Variable, Index] = {each: self._loop.counts[each] for each in numbers}
        with tasks(builder, self._tasks, self._loop.counts) as task:
            _set_numbers(builder, self._tasks, task)
            if lowered.is_safe:  # First, since the check itself may be a step of the task.
                builder.store(Access(lowered.is_safe, ZERO), builder.constant(1, DType.I32))
            inline(lowered.per_task)
            for block in self._blocks(builder, live_volume(builder, counts)):
                _set_numbers(builder, numbers, live_unravel(builder, block, counts))
                if lowered.is_safe:
                    self._skipping(builder, Access(lowered.is_safe, ZERO), inline)
                else:
                    inline(self._inner)
        # Stages run one after the other, so they can share their scratch memory.
        function, moved = builder.function, dict[Buffer, Buffer]()
        function.locals += lowered.tiles
        for alike in scratch.values():
            size = max(each.size for each in alike)
            moved |= dict.fromkeys(alike, builder.local("scratch", alike[0].dtype, size))
        function.body = with_buffers(function.body, moved)
        module.functions += [function, *self._functions(lowered.after, choices, module)]

    def _blocks(self, builder: Builder, count: Index) -> Iterator[Index]:
        part, parts = self._loop.part.index, self._loop.part.extent
        if self._lowered.is_safe:  # Taking turns balances the load under a causal mask.
            with builder.loop("turn", (count + (parts - 1) - part) // parts) as turn:
                yield turn * parts + part
        else:
            start, stop = Share(part, parts).of_live(
                builder, self._count, (ZERO, count) if count.terms else None
            )
            with builder.loop("block", stop, start=start) as block:
                yield block

    def _skipping(
        self, builder: Builder, flag: Access, inline: Callable[[Iterable[Step]], None]
    ) -> None:
        """The first attempt skips columns, and the second does not.

        Once skipping has not been safe, the task's other blocks go straight to the second.
        """
        lowered = self._lowered
        first, stop = lowered.visible
        count = stop.extent - 1
        with builder.loop("attempt", 2) as attempt:
            turn = attempt + builder.bind(builder.load(flag), 2)
            for _ in builder.when(turn - 1, 1 - turn):
                for end, (parameter, join) in enumerate([(first, Op.MAX), (stop, Op.MIN)]):
                    ends = (builder.load(Access(x.buffer, x.index + end)) for x in lowered.ranges)
                    visible = functools.reduce(functools.partial(builder.apply, join), ends)
                    is_retry = builder.cast(builder.index(attempt, DType.I32), DType.Bool)
                    whole = builder.constant(end * count, DType.I32)
                    visible = builder.index(builder.bind(visible, count + 1), DType.I32)
                    builder.set(parameter, builder.apply(Op.WHERE, is_retry, whole, visible))
                inline(lowered.per_block)
                for _ in builder.when(first.index - stop.index + (count - 1)):
                    inline(lowered.check)
                for _ in builder.when(attempt + builder.bind(builder.load(flag), 2) - 1):
                    inline(lowered.accumulate)


def _serial(statement: Statement) -> Statement:
    if isinstance(statement, LoopStatement) and statement.kind is Kind.PARALLEL:
        return statement._replace(kind=Kind.SERIAL)
    return statement
