"""Reporting which fast-math rules a plan uses."""

from collections.abc import Iterable, Iterator

from zyxc.egraph import Alternatives
from zyxc.graph.ops import Op
from zyxc.kernel.triton.generator import TF32_TOLERANCE
from zyxc.plan.extract.costs import Costs
from zyxc.plan.fusion.candidates import Candidate


def fast_rules_used(
    alternatives: Alternatives, kernels: Iterable[tuple[Candidate, Costs]]
) -> Iterator[str]:
    """Each kernel comes with the costs of its device, which hold its schedule."""
    for candidate, costs in kernels:
        # A pattern's kernel computes its own reference, whichever e-nodes its members are.
        inner = () if candidate.pattern else candidate.members
        touched = {*candidate.inputs, *inner, *candidate.outputs}
        yield from (name for name, values in alternatives.witnesses if values <= touched)
        tolerance = candidate.kernel and candidate.kernel.fused_op.tolerance
        if candidate.generator and tolerance == TF32_TOLERANCE:
            yield "TF32"
        multiplies_floats = any(each.op is Op.CONTRACT and each.dtype.is_float for each in inner)
        if (
            multiplies_floats
            and candidate.kernel
            and costs.of(candidate.kernel).schedule.get("dot")
        ):
            yield "the BF16 dot product"


def math_note(math: str, used: Iterable[str] = ()) -> str:
    """The line of `explain()`.

    >>> math_note("fast", ["winograd", "fold-batch-norm", "winograd"])
    'Math: fast, using fold-batch-norm, winograd.'
    """
    if names := ", ".join(sorted(set(used))):
        return f"Math: {math}, using {names}."
    return "Math: strict." if math == "strict" else "Math: fast, but the plan uses no fast rule."
