"""The lines of `explain()` on a backend's further generators, such as Triton and cuBLAS."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from zyxc.plan.fusion.candidates import Candidate
from zyxc.tune.tuner import Tuner


def generator_notes(
    candidates: Iterable[Candidate], chosen: Sequence[Candidate], tuner: Tuner
) -> Iterator[str]:
    used = {each.kernel for each in chosen}
    results = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    reasons: dict[str, str] = {}
    for kernel, name in {x.kernel: x.generator for x in candidates if x.generator}.items():
        assert kernel
        if rejection := tuner.rejection(kernel):
            reasons.setdefault(name, rejection)
        lost = "rejected" if rejection else "lost" if tuner.best(kernel) else "not timed"
        results[name]["chosen" if kernel in used else lost] += 1
    for name, counts in results.items():
        told = ", ".join(f"{count} {result}" for result, count in sorted(counts.items()))
        reason = f" ({reasons[name].splitlines()[0]})" if name in reasons else ""
        yield f"Kernels by {name}: {told}{reason}."
