"""The pattern for a `backward` kernel, whose reference is the gradient of the forward one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from zyxc.custom.tracing import outputs_of, trace
from zyxc.egraph import Operand, Pattern
from zyxc.egraph.partial import PartialPattern
from zyxc.errors import DTypeError
from zyxc.tensor.handle import Handle
from zyxc.tensor.transforms.autodiff import vjp


def with_gradients(reference: Callable[..., Any], count: int, *given: Any) -> tuple[Any, Any]:
    """The float outputs, and the float inputs' gradients.

    `given` has the reference's `count` arguments, and then a gradient for each of those outputs.
    """
    arguments = dict(enumerate(given[:count]))
    floats = {at: x for at, x in arguments.items() if isinstance(x, Handle) and x.dtype.is_float}

    def float_outputs(varied: dict[int, Any]) -> list[Any]:
        return [
            y for y in outputs_of(reference(*(arguments | varied).values())) if y.dtype.is_float
        ]

    outputs, pullback = vjp(float_outputs, floats)
    return outputs, list(pullback(list(given[count:]))[0].values())


def gradient_reference(reference: Callable[..., Any], count: int) -> Callable[..., Any]:
    return lambda *given: with_gradients(reference, count, *given)[1]


def backward_pattern(name: str, gradient: Callable[..., Any], forward: Pattern) -> Pattern:
    results = [forward.program.instructions[at] for at in forward.program.outputs]
    cotangents = [Operand(each.shape, each.dtype) for each in results if each.dtype.is_float]
    if not (cotangents and any(each.dtype.is_float for each in forward.operands)):
        raise DTypeError(
            f"pattern {forward.name!r} has no gradient, since that needs a float input and a "
            "float output; leave out `backward`"
        )
    return Pattern(name, (*forward.example, *cotangents), functools.partial(trace, name, gradient))


def single_gradients(
    reference: Callable[..., Any], count: int, backward: Pattern
) -> Sequence[Pattern]:
    """A pattern for each gradient, since a graph may not need them all.

    The forward outputs come with each, to bind the arguments that this gradient does not read.
    """

    def one(position: int, *given: Any) -> list[Any]:
        outputs, gradients = with_gradients(reference, count, *given)
        return [gradients[position], *outputs]

    name, example = backward.name, backward.example
    functions = (functools.partial(one, at) for at in range(len(backward.program.outputs)))
    return [
        PartialPattern(name, example, functools.partial(trace, name, function), backward, (at,))
        for at, function in enumerate(functions)
    ]
