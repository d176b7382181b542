"""The table of ATen ops, and the means to fill it.

A lowering takes an op's arguments in the order of its schema, with zyxc's tensors and dtypes in
place of PyTorch's. It may leave a half-precision result in F32, and it raises for arguments that
it cannot take.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.tape import Tape

Lowering: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

aten, prims = torch.ops.aten, torch.ops.prims

# By one overload of an op, or by the packet of all the others.
LOWERINGS: dict[Any, Lowering] = {}


def lowering_of(op: Any) -> Lowering | None:
    return LOWERINGS.get(op) or LOWERINGS.get(getattr(op, "overloadpacket", None))


def lowers(*ops: Any) -> Callable[[F], F]:
    def enter(lowering: F) -> F:
        LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return enter


def as_methods(names: str) -> None:
    """Enter ops for which `Tensor` has a method of the same name and arguments."""
    LOWERINGS.update({getattr(aten, name): getattr(Tensor, name) for name in names.split()})


def pulled_back(
    gradient: Tensor, function: Callable[..., Tensor], *sources: Tensor
) -> list[Tensor]:
    """zyxc's own gradients of `function`, which are the forms that its patterns look for."""
    # A tensor that is given twice has a gradient for each use.
    sources = tuple(source.clone() for source in sources)
    with Tape() as tape:
        return tape.gradient((function(*sources) * gradient).sum(), sources)


def widened(x: Tensor) -> Tensor:
    return x.to(x.dtype.accumulator)
