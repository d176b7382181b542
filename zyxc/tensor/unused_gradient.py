"""The gradient of a source that the target does not depend on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from zyxc.tensor.tensor import Tensor

_SUMS = ("__add__", "__radd__", "__iadd__", "__sub__", "__isub__", "add", "sub")
_SCALINGS = (
    *("__mul__", "__rmul__", "__imul__", "__truediv__", "__itruediv__", "__neg__", "mul", "div"),
    *("clamp", "clip", "nan_to_num", "to", "type_as", "float", "half", "bfloat16", "double"),
    *("clone", "detach"),
)


class UnusedGradient(Tensor):
    """Zeros that an optimizer treats as no gradient: it applies no decay and no momentum.

    Scaling, clipping and adding up such gradients keeps the class. It is only a hint, since a
    tensor can be assigned or be a tape's input, so the optimizer also checks the values.
    """

    __slots__ = ()

    def _is_used(self) -> Tensor:
        return self.ne(0).any()


class ReducedUnusedGradient(UnusedGradient):
    """All-reduced. Ranks without a gradient send -0, so the sum is -0 only if all of them did."""

    __slots__ = ()

    def _is_used(self) -> Tensor:
        return (self.ne(0) | ~self.signbit()).any()


def _keeping_class(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = getattr(Tensor, name)(self, *args, **kwargs)
        if isinstance(result, Tensor) and (name in _SCALINGS or all(map(_is_zero, args))):
            result.__class__ = type(self)
        return result

    return method


def _is_zero(term: Any) -> bool:
    return isinstance(term, UnusedGradient) or (isinstance(term, int | float) and term == 0)


for _name in (*_SUMS, *_SCALINGS):
    setattr(UnusedGradient, _name, _keeping_class(_name))
