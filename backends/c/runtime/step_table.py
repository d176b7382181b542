"""The rows of pool.c's table of steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from zyxc.backends.dependencies import Footprints, waves
from zyxc.backends.executable import Code, Executable, Jump, Place, Step
from zyxc.graph.ops import Call
from zyxc.kernel.ir.index import ceil_div

T = TypeVar("T")

_CHECK, _HOST_CALL, _JUMP = range(3)  # pool.c's kinds of step
_MOST_IN_A_WAVE = 32
_BYTES_FOR_A_THREAD = 48 << 10  # that one-thread steps must touch, to be worth one more


def step_rows(
    executable: Executable, kernels: Mapping[Code, T], operands: Sequence[T]
) -> list[list[T | int]]:
    """For `all_steps`, given the address of each kernel and of each step's operands."""
    rows: list[list[T | int]] = []
    for step, addresses, wave in zip(
        executable.all_steps, operands, _waves(executable), strict=True
    ):
        action, given = step.action, (len(step.buffers), addresses)
        if isinstance(action, Code):
            division = action.threads, action.shares or action.threads, int(action.support is None)
            rows.append([kernels[action], *division, *wave, *given, 0, 0, 0])
        elif isinstance(action, Jump):
            rows.append([0, 1, 1, 0, *wave, *given, _JUMP, *action])
        else:
            kind = _HOST_CALL if isinstance(action, Call) else _CHECK
            rows.append([0, 1, 1, 0, *wave, *given, kind, 0, 0])
    return rows


def _waves(executable: Executable) -> Iterator[tuple[int, int]]:
    """For each step, how many are left of its wave, and the threads that run them."""
    footprints, most = Footprints(executable), executable.threads
    for steps in (*(prepack.steps for prepack in executable.prepacks), executable.steps):
        for wave in waves(steps, footprints, _MOST_IN_A_WAVE if most > 1 else 1):
            width = min(most, _width(wave, executable.places))
            yield from ((len(wave) - at, width) for at in range(len(wave)))


def _width(wave: Sequence[Step], places: Sequence[Place]) -> int:
    threads = [step.action.threads if isinstance(step.action, Code) else 1 for step in wave]
    if len(wave) == 1:
        return threads[0]
    single = [step for step, count in zip(wave, threads, strict=True) if count == 1]
    # Not their footprints, in which one element of a scan's sequence stands for all of it.
    nbytes = sum(places[buffer].type.nbytes for step in single for buffer in step.touched)
    shared = sum(threads) - len(single)
    return max(1, shared + min(len(single), ceil_div(nbytes, _BYTES_FOR_A_THREAD)))
