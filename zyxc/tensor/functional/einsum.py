"""Einstein summation, as contractions of pairs in a cheap order."""

from __future__ import annotations

import functools
import re
import string
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build
from zyxc.graph.node import Node, Shape
from zyxc.graph.sizes.symbols import most
from zyxc.tensor.functional.common import rounded, total
from zyxc.tensor.functional.operands import require_one_dtype, wide
from zyxc.tensor.ops.diagonals import diagonal_of
from zyxc.tensor.promotion import array_node

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
# The best order is found by trying them all, up to this many operands.
_EXHAUSTIVE = 5


class _Term(NamedTuple):
    node: Node
    labels: str


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """Sum products of the operands as `equation` says: `einsum("bij,bjk->bik", a, b)`."""
    if not isinstance(equation, str):
        raise DTypeError(
            f"einsum needs an equation such as 'ij,jk->ik' first, got {type(equation).__name__}"
        )
    given = operands[0] if len(operands) == 1 and isinstance(operands[0], Sequence) else operands
    nodes = [array_node("einsum", tensor) for tensor in given]
    inputs, output = _parsed(equation, tuple(len(node.shape) for node in nodes))
    require_one_dtype("einsum", *nodes)
    dtype = nodes[0].dtype
    sizes = _sizes(equation, inputs, nodes)
    terms = [
        _plain(_Term(wide(node), labels), sizes) for node, labels in zip(nodes, inputs, strict=True)
    ]
    for step in _order(
        tuple((term.labels, tuple(map(most, term.node.shape))) for term in terms), output
    ):
        joined, *others = [terms.pop(at) for at in sorted(step, reverse=True)][::-1]
        while others:
            other = others.pop()
            later = output + "".join(term.labels for term in (*terms, *others))
            joined = _multiplied(joined, other, later, sizes)
        terms.append(joined)
    return rounded(_arranged(_summed(terms[0], output), output, sizes), dtype)


@functools.lru_cache(maxsize=256)
def _parsed(equation: str, ranks: tuple[int, ...]) -> tuple[tuple[str, ...], str]:
    """The labels of each operand and of the result, with unused letters for the ellipsis."""
    left, arrow, output = "".join(equation.split()).partition("->")
    inputs = left.split(",")
    for term in (*inputs, output):
        if not _TERM.fullmatch(term):
            raise ShapeError(
                f"einsum: {term!r} in {equation!r} may hold only letters and one '...'"
            )
    if len(inputs) != len(ranks):
        raise ShapeError(f"einsum: {equation!r} is for {len(inputs)} operands, got {len(ranks)}")
    elided = [rank - len(term.replace("...", "")) for term, rank in zip(inputs, ranks, strict=True)]
    for term, rank, count in zip(inputs, ranks, elided, strict=True):
        if count < 0 or (count and "..." not in term):
            raise ShapeError(
                f"einsum: {term!r} in {equation!r} needs a label for each axis of its operand, "
                f"which has {rank}; '...' stands for any number"
            )
    spare = "".join(letter for letter in string.ascii_letters if letter not in left)[: max(elided)]
    if len(spare) < max(elided):
        raise ShapeError(f"einsum takes at most 52 distinct axes; split {equation!r} in two")
    if not arrow:
        output = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    for label in output.replace("...", ""):
        if label not in left or output.count(label) > 1:
            raise ShapeError(
                f"einsum: {label!r} in the result of {equation!r} must appear there once, "
                "and in an operand"
            )
    spelled = (
        term.replace("...", spare[len(spare) - count :])
        for term, count in zip(inputs, elided, strict=True)
    )
    return tuple(spelled), output.replace("...", spare)


def _sizes(equation: str, inputs: Sequence[str], nodes: Sequence[Node]) -> dict[str, int]:
    """Each label's size. A size of 1 broadcasts between operands, but not within one."""
    sizes: dict[str, int] = {}
    for labels, node in zip(inputs, nodes, strict=True):
        for label, size in zip(labels, node.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            if size not in (1, sizes[label]) or size != node.shape[labels.index(label)]:
                shapes = ", ".join(str(node.shape) for node in nodes)
                raise ShapeError(
                    f"einsum: the axes of {label if label in equation else '...'!r} in "
                    f"{equation!r} must agree in size, got shapes {shapes}"
                )
    return sizes


def _plain(term: _Term, sizes: dict[str, int]) -> _Term:
    """`term` with its diagonals taken, and without the axes that it broadcasts along."""
    node, labels = term
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = labels.index(repeated[0]), labels.rindex(repeated[0])
        others = [axis for axis in range(len(labels)) if axis not in pair]
        node = diagonal_of(build.permute(node, [*others, *pair]))
        labels = "".join(labels[axis] for axis in others) + repeated[0]
    labels = "".join(x for x, size in zip(labels, node.shape, strict=True) if size == sizes[x])
    return _Term(build.reshape(node, tuple(sizes[label] for label in labels)), labels)


@functools.lru_cache(maxsize=256)
def _order(terms: tuple[tuple[str, Shape], ...], output: str) -> list[Sequence[int]]:
    """The positions of the terms to multiply at each step; their product joins the end."""
    if len(terms) <= 2:
        return [range(len(terms))]
    equation = ",".join(labels for labels, _ in terms) + "->" + output
    blanks = [np.broadcast_to(0, [size or 1 for size in shape]) for _, shape in terms]
    search = "optimal" if len(terms) <= _EXHAUSTIVE else "greedy"
    path, _ = np.einsum_path(equation, *blanks, optimize=(search, 2**62))
    return list(path[1:])


def _multiplied(left: _Term, right: _Term, later: str, sizes: dict[str, int]) -> _Term:
    """The product, summed over every label that is not needed `later`."""
    left, right = _summed(left, later + right.labels), _summed(right, later + left.labels)
    present = left.labels + right.labels
    labels = "".join(label for label in dict.fromkeys(later) if label in present)
    if set(labels) == set(present):
        return _Term(_arranged(left, labels, sizes) * _arranged(right, labels, sizes), labels)
    return _Term(build.contract(*left, *right, labels), labels)


def _summed(term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Term(total(term.node, axes), "".join(x for x in term.labels if x in kept))


def _arranged(term: _Term, labels: str, sizes: dict[str, int]) -> Node:
    """`term` with its axes in the order of `labels`, broadcast along those that it lacks."""
    shape = tuple(sizes[label] for label in labels)
    return build.broadcast_along(term.node, [labels.index(label) for label in term.labels], shape)
