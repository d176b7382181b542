"""The results of prepacks. They belong to the weights and the packing, so plans share them."""

import contextlib
import functools
import itertools
import re
import uuid
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from zyxc.backends.executable import Code, Executable, Prepack, aligned
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.host.memory import allocate

_ARGUMENT = re.compile(r"\bin\d+\b|\bargs\[\d+\]")


class _Recipe(NamedTuple):
    """A prepack with its buffers numbered in order of use, so that it is equal in any plan."""

    work: str
    sources: list[int]
    results: list[int]
    offsets: list[int]  # of the results in one block, and then its size


@dataclass(eq=False)
class _Result:
    memory: Array
    sources: list[Array | None]  # held, so that no other array takes one of their ids


# Not a WeakValueDictionary, whose callback is Python code that could swallow a Ctrl-C.
_shared: dict[Hashable, weakref.ref[_Result]] = {}


class PrepackResults:
    """Those of one runner. An array that is bound must not change while any runner has it."""

    def __init__(self, executable: Executable) -> None:
        self._recipes = [_recipe(prepack, executable) for prepack in executable.prepacks]
        self._held: dict[int, _Result] = {}

    def drop(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._held.pop(number, None)

    @contextlib.contextmanager
    def bound(
        self, number: int, arrays: Sequence[Array | None], pointers: Array, is_trial: bool
    ) -> Iterator[bool]:
        """Point a prepack's buffers at its results. Yields whether the block must compute them."""
        work, slots, buffers, offsets = self._recipes[number]
        sources = [arrays[slot] for slot in slots]
        # A trial changes its inputs in place, unless they are read-only.
        may_share = not (is_trial and any(x is not None and x.flags.writeable for x in sources))
        key = work, *map(id, sources)
        known = reference() if may_share and (reference := _shared.get(key)) else None
        self._held[number] = result = known or _Result(allocate((offsets[-1],), DType.U8), sources)
        for buffer, offset in zip(buffers, offsets, strict=False):
            pointers[buffer] = result.memory.ctypes.data + offset
        yield known is None
        if may_share:
            _shared[key] = weakref.ref(result, functools.partial(_shared.pop, key))


def _recipe(prepack: Prepack, executable: Executable) -> _Recipe:
    places = executable.places
    buffers = list(dict.fromkeys(at for step in prepack.steps for at in step.touched))
    sources = [at for at in buffers if places[at].kind == "input"]
    results = [
        x for x in buffers if places[x].kind == "arena" and places[x].at < executable.kept_bytes
    ]
    steps = []
    for step in prepack.steps:
        operands = itertools.zip_longest(step.buffers, step.offsets, fillvalue=0)
        used = tuple((buffers.index(at), offset) for at, offset in operands if at in step.touched)
        action = step.action
        # Only generated code is known to do the same in any plan.
        is_generated = isinstance(action, Code) and action.support is not None
        steps.append((_anonymous(cast(Code, action)) if is_generated else uuid.uuid4(), used))
    work = repr([*steps, *((places[at].type, at in results) for at in buffers)])
    sizes = (aligned(places[at].type.nbytes) for at in results)
    return _Recipe(work, sources, results, [0, *itertools.accumulate(sizes)])


@functools.lru_cache(maxsize=64)
def _anonymous(code: Code) -> str:
    """A digest that ignores the positions of its arguments, which depend on the kernel."""
    names: dict[str, str] = {}
    source = _ARGUMENT.sub(lambda name: names.setdefault(name[0], f"#{len(names)}"), code.source)
    return replace(code, source=source).digest
