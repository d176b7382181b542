"""The lines of `explain()` on what a plan does to save memory, and what that costs."""

from collections.abc import Hashable, Iterator, Sequence

from zyxc.graph.ops import VIEWS, Op
from zyxc.graph.program import Program
from zyxc.plan.extract.costs import Costs
from zyxc.plan.fusion.candidates import Candidate
from zyxc.plan.fusion.saturated import SaturatedProgram
from zyxc.plan.fusion.weights import MOST_PREPACKED, Prepacking
from zyxc.plan.plan import duration


def mark_checkpointed(program: Program, kernels: Sequence[Candidate]) -> None:
    """Mark the kernels that `checkpoint` added: past a barrier, they repeat earlier work."""
    if not any(step.op is Op.BARRIER for step in program.instructions):
        return
    numbers, first = list[int](), dict[Hashable, int]()
    for at, (op, operands, *rest) in enumerate(program.instructions):
        key = op, *(numbers[x] for x in operands), *rest
        numbers.append(numbers[operands[0]] if op is Op.BARRIER else first.setdefault(key, at))
    for kernel in kernels:
        is_copy = numbers[kernel.site] != kernel.site
        kernel.is_recomputed |= is_copy and any(x.op not in VIEWS for x in kernel.members)


def memory_notes(
    saturated: SaturatedProgram, kernels: Sequence[Candidate], costs: Costs, budget: int | None
) -> Iterator[str]:
    if budget is not None:
        yield f"Memory: at most {budget / 2**20:,.2f} MiB was allowed."
    if again := [kernel for kernel in kernels if kernel.is_recomputed]:
        seconds, total = costs.per_replay(again), costs.per_replay(kernels)
        nbytes = sum(value.nbytes for kernel in again for value in kernel.outputs)
        yield (
            f"Recomputed: {nbytes / 2**20:,.2f} MiB, by the {len(again)} kernels marked `again`, "
            f"which take {duration(seconds)}, or {seconds / (total or 1):.0%} of a replay."
        )
    if saturated.prepacking is not Prepacking.ALL and saturated.program.invariant:
        cause = f"they exceed {MOST_PREPACKED >> 20} MiB" if budget is None else "memory is short"
        yield f"Weights are read where they are, with no packed copy, since {cause}."
