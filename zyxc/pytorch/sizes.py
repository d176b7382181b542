"""PyTorch's symbolic sizes as zyxc's, and what is known of their ranges before a plan is made."""

import collections
import contextlib
import functools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx
from torch._guards import TracingContext

from zyxc.graph.sizes.symbols import maximum, minimum
from zyxc.pytorch.nodes import SYMBOLIC, example_of, hinted

Expression: TypeAlias = Any  # of SymPy's

_HEADROOM = 1.5
_MAX_FREE_BOUND = 1024
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Min": minimum,
    "Max": maximum,
    "ToFloat": lambda size: size * 1.0,
    "OpaqueUnaryFn_sqrt": lambda size: size**0.5,
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
}

# By function, the largest size of each axis of each argument in the graphs compiled for it so far.
_largest = weakref.WeakKeyDictionary[CodeType, dict[Hashable, int]]()


class Expected(NamedTuple):
    """What to expect of a symbol."""

    earlier: int | None = None  # its largest size in the function's earlier graphs
    least_bound: int = 0


def forget_sizes() -> None:
    _largest.clear()


def expression_of(number: Any) -> Expression:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def evaluated(expression: Expression, known: Mapping[Expression, Any]) -> Any:
    """Raises KeyError for a symbol that is not `known`, or a function that sizes lack."""
    if isinstance(expression, int | float):
        return expression
    if expression in known:
        return known[expression]
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    function = _FUNCTIONS[type(expression).__name__]
    operands = [evaluated(each, known) for each in expression.args]
    return functools.reduce(function, operands) if operands[1:] else function(*operands)


def follows_from(expression: Expression, known: Iterable[Expression]) -> bool:
    with contextlib.suppress(KeyError, ArithmeticError):
        evaluated(expression, dict.fromkeys(known, 1009))
        return True
    return False


def sizes_of(example: Any) -> Sequence[Any]:
    """A tensor's sizes, or an integer itself."""
    if isinstance(example, torch.Tensor):
        return list(example.shape)
    return [example] if isinstance(example, torch.SymInt | int) else []


def variables_of(inputs: Sequence[fx.Node]) -> dict[Expression, tuple[int, int]]:
    """The sizes that the others follow from, each with an input and an axis that has it."""
    every = [
        (size.node.expr, (at, axis))
        for at, node in enumerate(inputs)
        for axis, size in enumerate(sizes_of(example_of(node)))
        if isinstance(size, torch.SymInt)
    ]
    found: dict[Expression, tuple[int, int]] = {}
    for expression, place in sorted(every, key=lambda each: not each[0].is_Symbol):
        if not follows_from(expression, found):
            found[expression] = place
    return found


def upper_limit(size: torch.SymInt) -> float:
    """What PyTorch's guards allow, as for a length that slices a table of positions."""
    return float(size.node.shape_env.bound_sympy(size.node.expr).upper)


def expectations(captured: fx.GraphModule) -> dict[Expression, Expected]:
    """For the symbols of a graph of Dynamo's. Its sizes are remembered for the next graph."""
    context = TracingContext.try_get()
    largest = _largest.setdefault(context.traced_code[0], {}) if context else {}
    earlier: dict[Expression, int] = {}
    sizes: dict[Expression, int] = {}
    batches = set()
    for name, example in _arguments(captured):
        for axis, size in enumerate(sizes_of(example)):
            before = largest.get((name, axis))
            largest[name, axis] = max(before or 0, hinted(size))
            if isinstance(size, torch.SymInt) and (symbol := size.node.expr).is_Symbol:
                sizes[symbol] = max(sizes.get(symbol, 0), largest[name, axis])
                if before is not None:
                    earlier[symbol] = max(earlier.get(symbol, 0), before)
                if isinstance(example, torch.Tensor) and not axis:
                    batches.add(symbol)
    # Batches are seldom larger than the first, but lengths often are.
    bounds = {
        symbol: 1 << int(size * _HEADROOM).bit_length()
        for symbol, size in sizes.items()
        if symbol not in batches
    }
    bounds = _raised_while_free(captured, sizes, bounds)
    return {symbol: Expected(earlier.get(symbol), bounds.get(symbol, 0)) for symbol in sizes}


def _arguments(captured: fx.GraphModule) -> Iterator[tuple[Hashable, Any]]:
    """Each with a name, which tells apart the models that one function is compiled for."""
    inputs = captured.graph.find_nodes(op="placeholder")
    examples = [node.meta.get("example_value") for node in inputs]
    model = sum(hinted(x.numel()) for x in examples if isinstance(x, torch.nn.Parameter))
    for node, example in zip(inputs, examples, strict=True):
        if source := getattr(node.meta.get("grapharg"), "source", None):
            yield (model, repr(source), len(sizes_of(example))), example


def _raised_while_free(
    captured: fx.GraphModule, sizes: Mapping[Expression, int], bounds: dict[Expression, int]
) -> dict[Expression, int]:
    """Higher bounds save plans, and cost little while the weights outweigh all that varies."""
    if not bounds:
        return bounds
    weights, varying = 0, collections.Counter[tuple[Expression, ...]]()
    for node in captured.graph.nodes:
        example = node.meta.get("example_value")
        if isinstance(example, torch.nn.Parameter):
            weights += hinted(example.numel())
        elif isinstance(example, torch.Tensor) and not example._is_view():
            varying[tuple(map(expression_of, example.shape))] += 1

    def elements(known: Mapping[Expression, int]) -> Any:
        return sum(
            count * math.prod(evaluated(size, known) for size in shape)
            for shape, count in varying.items()
            if all(follows_from(size, known) for size in shape)
        )

    while True:
        doubled = {x: max(bound, min(2 * bound, _MAX_FREE_BOUND)) for x, bound in bounds.items()}
        if doubled == bounds or elements({**sizes, **doubled}) > weights:
            return bounds
        bounds = doubled
