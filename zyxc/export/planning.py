"""From the plan that a tape ran with to one that C alone can run."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from zyxc.backends.executable import Executable
from zyxc.errors import BackendError
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.graph.sizes.binding import specialized
from zyxc.graph.sizes.symbols import symbols_in
from zyxc.plan import Options, Plan, plan_for
from zyxc.plan.plan import PlannedKernel
from zyxc.plan.planner import disableable_names


class Standalone(NamedTuple):
    program: Program
    plan: Plan
    executable: Executable
    notes: list[str]  # on each way in which it differs from the plan that the tape ran with


def standalone(program: Program, options: Options, plan: Plan | None) -> Standalone:
    """`plan` if it will do, else a new one for the CPU without the patterns that need libraries."""
    _refuse_host_routines(program)
    notes = []
    if program.symbols and all(symbol.automatic for symbol in program.symbols):
        notes.append("It has the sizes that it was traced at; Dims export sizes that vary.")
        program, plan = specialized(program), None
    kept = [*program.invariant, *(slot for slot, _ in program.updates)]
    for symbol in symbols_in([program.inputs[slot].shape for slot in kept]):
        raise BackendError(
            f"cannot export a tape that keeps a tensor of the size Dim {symbol}, since a weights "
            "file has fixed sizes; add that tensor to `inputs`"
        )
    if options.device != "c":
        notes.append(f"The tape runs on {options.device}; it was planned again for this CPU.")
        options, plan = dataclasses.replace(options, device="c"), None
    plan = plan or plan_for(program, options)
    while patterns := {_pattern_with_library(kernel) for kernel in _kernels(plan)} - {""}:
        notes += [
            f"The pattern {name} calls a prebuilt library; the tape was planned again without it."
            for name in sorted(patterns)
        ]
        options = dataclasses.replace(options, disable=options.disable | patterns)
        plan = plan_for(program, options)
    if plan.executable is None:
        raise BackendError("there is no C backend to plan for; `zyxc doctor` says why")
    return Standalone(program, plan, plan.executable, notes)


def patterns_of(plan: Plan) -> list[str]:
    return sorted({kernel.pattern for kernel in _kernels(plan) if kernel.pattern})


def _kernels(plan: Plan) -> tuple[PlannedKernel, ...]:
    return *plan.setup, *plan.kernels


def _pattern_with_library(kernel: PlannedKernel) -> str:
    """A `Binary` has no source. Source that opens a library would miss it on another machine."""
    if not kernel.pattern or (kernel.source and "dlopen" not in kernel.source):
        return ""
    family = kernel.pattern.partition("/")[0]
    return family if family in disableable_names() else kernel.pattern


def _refuse_host_routines(program: Program) -> None:
    if program.collectives:
        raise BackendError(
            "cannot export all_reduce, which needs MPI; export a tape that one process froze"
        )
    origins = dict(program.origins)
    found: dict[str, None] = {}
    for at, instruction in enumerate(program.instructions):
        bodies = instruction.attr.bodies if instruction.op is Op.CONTROL else ()
        inner = (step for body in bodies for x in body.with_bodies() for step in x.instructions)
        for step in (instruction, *inner):
            if step.op is Op.CALL:
                origin = origins.get(at)
                place = f" ({Path(origin.file).name}:{origin.line})" if origin else ""
                found[f"{step.attr.routine}{place}"] = None
    if found:
        raise BackendError(
            f"cannot export {', '.join(found)}: such routines run in Python, as sorting, topk, "
            "median, matrix factorizations and collectives do. Freeze a tape without them, and "
            "do that part in your own program"
        )
