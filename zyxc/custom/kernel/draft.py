"""A kernel under construction: the loop IR so far, and the stack of open blocks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from zyxc.custom.kernel.bounds import never_negative
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.index import Index, Variable
from zyxc.kernel.ir.loops import Kind, Value


@dataclass(eq=False)
class Block:
    kind: Kind | None  # None for a branch, and for the kernel as a whole
    facts: list[Index] = field(default_factory=list)  # each is known to be >= 0 in the block
    # Its variables that are the same in all threads of a group, provided that `controls` are.
    uniform: list[Variable] = field(default_factory=list)
    controls: tuple[Index, ...] = ()  # the loop bounds or branch conditions


class Draft:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        # With one thread, the builder would drop ranges of a single group or thread.
        self.builder = Builder(threads=2)
        self.blocks = [Block(None)]

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """A block that is left early stays open, which marks the kernel as unfinished."""
        self.blocks.append(block)
        yield
        if self.blocks[-1] is not block:
            raise unfinished()
        self.blocks.pop()

    def innermost(self, kind: Kind) -> Block | None:
        return next((block for block in reversed(self.blocks) if block.kind is kind), None)

    def require_inside(self, kind: Kind, what: str) -> None:
        if not self.innermost(kind):
            raise ValueError(f"Kernel: {what} belongs inside `for ... in kernel.{kind.value}s()`")

    def require_visible(self, block: Block, what: str) -> None:
        if block not in self.blocks:
            raise ValueError(
                f"Kernel: {what} is used outside the loop, branch or kernel that made it; to carry "
                "a value out, make a kernel.variable() before the block and assign to it inside"
            )

    def bind(self, value: Value, extent: int) -> Index:
        """An integer scalar as an index, clamped into `range(extent)`."""
        index = self.builder.bind(value, extent)
        if not self.innermost(Kind.THREAD):
            self.blocks[-1].uniform += index.variables
        return index

    def proves(self, index: Index) -> bool:
        """Whether `index` is never negative here."""
        facts = (fact for block in self.blocks for fact in block.facts)
        return index.low >= 0 or never_negative(index, list(facts))


def unfinished() -> ValueError:
    return ValueError(
        "Kernel: a loop or branch was not run to its end; Python's break and return cannot leave "
        "one, so skip work with kernel.when() instead"
    )
