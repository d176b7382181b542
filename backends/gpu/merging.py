"""Horizontal fusion of launches: small kernels that are independent run as one."""

import itertools
from collections.abc import Container, Hashable, Iterator, Sequence

from zyxc.backends.dependencies import Order
from zyxc.backends.executable import Code, Step
from zyxc.backends.gpu.printer import GpuPrinter
from zyxc.graph.ops import Failure
from zyxc.kernel.gpu.target import GpuTarget

NAME = "merged-launches"
_RESIDENT_THREADS = 2048  # on one unit. A kernel that fills the device gains nothing from company.
_REACH = 16  # launches that a kernel may move ahead by, which lengthens its results' lives


def merged(
    steps: Sequence[Step], inputs: Container[int], target: GpuTarget, printer: GpuPrinter
) -> Iterator[Step]:
    """`steps` has no jumps. Those that write one of the `inputs` stay after the checks."""
    launches: list[list[Step]] = []
    order, floor = Order(), 0
    for step in steps:
        is_generated = isinstance(step.action, Code) and step.action.support is not None
        read, written = _accesses(step, inputs)
        first = max(floor, len(launches) - _REACH, 1 + max(order.before(read, written), default=-1))
        places = range(first, len(launches)) if is_generated else ()
        at = next((at for at in places if _fit([*launches[at], step], target, printer)), None)
        if at is None:
            at = len(launches)
            launches.append([])
        launches[at].append(step)
        order.add(at, read, written)
        # A user's kernel or a host routine may rely on a check, or on the order of its calls.
        floor = floor if is_generated or isinstance(step.action, Failure) else len(launches)
    return (each[0] if len(each) == 1 else side_by_side(each, printer) for each in launches)


def _accesses(step: Step, inputs: Container[int]) -> tuple[list[Hashable], list[Hashable]]:
    action, touched = step.action, list[Hashable](step.touched)
    if isinstance(action, Failure):
        return touched, [Failure]
    if not isinstance(action, Code) or action.written is None:
        return [], touched
    written = [step.buffers[at] for at in action.written]
    return touched + [Failure] * any(each in inputs for each in written), list(written)


def _arguments(step: Step) -> dict[int, tuple[int, int]]:
    """The buffer and the offset of each argument that is used."""
    assert isinstance(step.action, Code)
    given = itertools.zip_longest(step.buffers, step.offsets, fillvalue=0)
    return {at: each for at, each in enumerate(given) if at not in step.action.unused}


def _fit(steps: Sequence[Step], target: GpuTarget, printer: GpuPrinter) -> bool:
    codes = [step.action for step in steps if isinstance(step.action, Code)]
    if len(codes) < len(steps) or any(x.support is None or x.language for x in codes):
        return False
    threads = sum(code.groups[0] * code.threads for code in codes)
    return (
        threads <= target.units * _RESIDENT_THREADS
        and sum(code.shared_bytes for code in codes) <= target.group_bytes
        and len({x for step in steps for x in _arguments(step).values()}) <= target.arguments
        and printer.may_merge(codes)
    )


def side_by_side(steps: Sequence[Step], printer: GpuPrinter) -> Step:
    every = list(dict.fromkeys(x for step in steps for x in _arguments(step).values()))
    parts, written = [], set[int]()
    for step in steps:
        code, numbers = step.action, {at: every.index(x) for at, x in _arguments(step).items()}
        assert isinstance(code, Code) and code.written is not None
        parts.append((code, list(numbers.values())))
        written.update(numbers[at] for at in code.written)
    buffers, offsets = zip(*every, strict=True)
    return Step(printer.merged(parts, tuple(sorted(written))), buffers, offsets)
