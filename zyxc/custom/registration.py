"""The handle that unregisters a pattern or a rule."""

from collections.abc import Callable, Iterable
from typing import Self

from zyxc.plan.patterns.misses import warn_if_unmatched


class Registration:
    """Active, in all threads, until `remove()` or the end of its `with` block.

    Tapes that were frozen meanwhile keep their plans.
    """

    def __init__(self, names: Iterable[str], undo: Callable[[], None]) -> None:
        self.names = tuple(sorted(names))  # as `disable=` takes them
        self._undo = undo

    def remove(self) -> None:
        """Calling it again does nothing."""
        self._undo()
        warn_if_unmatched(self.names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"Registration({', '.join(map(repr, self.names))})"
