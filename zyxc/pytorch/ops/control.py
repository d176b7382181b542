"""PyTorch's higher-order ops. A subgraph is given as a function of zyxc's tensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch._higher_order_ops  # This defines them.

from zyxc.pytorch.ops.table import lowers
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.transforms.control import cond, scan, while_loop

_Body: TypeAlias = Callable[..., Any]
_Values: TypeAlias = Sequence[Any]


@lowers(torch.ops.higher_order.cond)
def _cond(predicate: Tensor | bool, then: _Body, otherwise: _Body, operands: _Values) -> Any:
    if not isinstance(predicate, Tensor):  # It compares sizes, which a plan knows.
        return (then if predicate else otherwise)(*operands)
    return cond(predicate, then, otherwise, *operands)


@lowers(torch.ops.higher_order.while_loop)
def _while_loop(goes_on: _Body, body: _Body, firsts: _Values, constants: _Values) -> Any:
    return while_loop(
        lambda state: goes_on(*state, *constants)[0],
        lambda state: body(*state, *constants),
        list(firsts),
    )


@lowers(torch.ops.higher_order.scan)
def _scan(body: _Body, firsts: _Values, xs: _Values, constants: _Values) -> list[Any]:
    def step(carry: _Values, elements: _Values) -> tuple[Any, Any]:
        results = body(*carry, *elements, *constants)
        return results[: len(firsts)], results[len(firsts) :]

    lasts, stacks = scan(step, list(firsts), list(xs))
    return [*lasts, *stacks]
