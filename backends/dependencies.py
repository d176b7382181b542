"""Which steps must wait for which, from the bytes that each reads and writes."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from zyxc.backends.executable import Code, Executable, Jump, Step


class Extent(NamedTuple):
    """A range of bytes that a step uses: in the arena (-1), or in the buffer of that number."""

    space: int
    start: int
    stop: int
    is_written: bool


class Footprints:
    def __init__(self, executable: Executable) -> None:
        self._places = executable.places
        cursors = (step.buffers for step in executable.steps if isinstance(step.action, Jump))
        pairs = (pair for each in cursors for pair in zip(each[1::2], each[2::2], strict=False))
        self._bases = {view: base for view, base in pairs if self._places[view].kind == "view"}

    def of(self, step: Step) -> list[Extent]:
        """Code that does not say what it writes may write any argument."""
        code = step.action
        assert isinstance(code, Code)
        return [
            Extent(*self._bytes(buffer), code.written is None or at in code.written)
            for at, buffer in enumerate(step.buffers)
            if at not in code.unused
        ]

    def _bytes(self, buffer: int) -> tuple[int, int, int]:
        while buffer in self._bases:
            buffer = self._bases[buffer]
        kind, at, tensor_type = self._places[buffer]
        space, start = (-1, at) if kind == "arena" else (buffer, 0)
        return space, start, start + tensor_type.nbytes


class Order:
    """For resources that are equal or disjoint: which numbered steps a new one must follow."""

    def __init__(self) -> None:
        self._writer: dict[Hashable, int] = {}
        self._readers: dict[Hashable, list[int]] = {}

    def before(self, read: Sequence[Hashable], written: Sequence[Hashable]) -> set[int]:
        found = {self._writer[each] for each in (*read, *written) if each in self._writer}
        return found.union(*(self._readers.get(each, ()) for each in written))

    def add(self, step: int, read: Iterable[Hashable], written: Iterable[Hashable]) -> None:
        for each in read:
            self._readers.setdefault(each, []).append(step)
        for each in written:
            self._writer[each], self._readers[each] = step, []


def conflict(earlier: Sequence[Extent], later: Sequence[Extent]) -> bool:
    return any(
        a.space == b.space and a.start < b.stop and b.start < a.stop
        for a in earlier
        for b in later
        if a.is_written or b.is_written
    )


def waves(steps: Sequence[Step], footprints: Footprints, most: int) -> Iterator[list[Step]]:
    """Runs of up to `most` steps that may run at once. Only generated code has company."""
    wave, used = list[Step](), list[Extent]()
    for step in steps:
        is_generated = isinstance(step.action, Code) and step.action.written is not None
        own = footprints.of(step) if is_generated else []
        if wave and not (used and own and len(wave) < most and not conflict(used, own)):
            yield wave
            wave, used = [], []
        wave.append(step)
        used += own
    if wave:
        yield wave
