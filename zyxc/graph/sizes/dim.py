"""`Dim`, the size that a user names and bounds."""

import operator

from zyxc.errors import ShapeError
from zyxc.graph.sizes.symbols import Size, Symbol


class Dim(Size):
    """A size that may be anything from `min` to `max`; see `Tensor.dynamic`."""

    def __init__(self, name: str, max: int, min: int = 1) -> None:
        if not isinstance(name, str) or not name:
            raise ShapeError(f"Dim needs a name, got {name!r}; write Dim('batch', max=64)")
        low, high = operator.index(min), operator.index(max)
        if not 0 <= low <= high or high < 1:
            raise ShapeError(f"Dim {name}: give 0 <= min <= max and max >= 1, got {min} and {max}")
        self.name, self.min, self.max = name, low, high
        self._symbol = Symbol(name, low, high, high)
        super().__init__(Size.of(self._symbol).terms)

    def bound_to(self, example: int) -> Size:
        """From now on this stands for an axis that has the size `example`."""
        if not self.min <= example <= self.max:
            raise ShapeError(
                f"Dim {self.name} is from {self.min} to {self.max}, but the axis has the size "
                f"{example}; widen the Dim"
            )
        if example != self._symbol.example:
            self._symbol = Symbol(self.name, self.min, self.max, example)
            self._set({(self._symbol,): 1})
        return Size.of(self._symbol)
