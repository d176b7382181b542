"""Connectionist temporal classification, as a loop over time.

An alignment walks through states: blank, label 0, blank, label 1, ..., blank. Past the end of its
input it can only stay in the last of them, so every sample is read off at the same final step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph import build, control
from zyxc.graph.checks import check, checked_indices
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node, constant
from zyxc.graph.ops import Op
from zyxc.graph.sizes.symbols import minimum
from zyxc.tensor.functional.common import laid_along, padded, rounded, total
from zyxc.tensor.functional.losses import reduced
from zyxc.tensor.functional.operands import real
from zyxc.tensor.functional.softmaxes import probabilities
from zyxc.tensor.handle import Handle
from zyxc.tensor.ops.indexing import taken
from zyxc.tensor.promotion import array_node, with_rule

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

Lengths: TypeAlias = "Tensor | Sequence[int] | int"


def ctc_loss(
    self: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The loss of log-probabilities (time, batch, classes) for labels, over all their alignments.

    `targets` is (batch, longest), or all of the labels end to end. The gradient is the true one;
    PyTorch's agrees with it once both have passed through `log_softmax`.
    """
    x = real("ctc_loss", self)
    if len(x.shape) not in (2, 3):
        raise ShapeError(
            f"ctc_loss needs log-probabilities of shape (time, batch, classes) or (time, classes), "
            f"got {x.shape}"
        )
    steps, *batch, classes = x.shape
    if not 0 <= blank < classes:
        raise IndexError(f"ctc_loss: blank must be one of the {classes} classes, got {blank}")
    samples = math.prod(batch)
    durations = _lengths("input_lengths", input_lengths, samples, steps)
    labels, counts = _labels(targets, target_lengths, samples, steps)
    is_label = build.iota(labels.shape, 1, DType.I64) < laid_along(counts, 0, labels.shape)
    labels = checked_indices(build.where(is_label, labels, blank), classes, "ctc_loss", wrap=False)
    states = build.pad(labels, 1, 1, minimum(1, labels.shape[1]), blank, step=2)
    is_last = build.iota(states.shape, 1, DType.I64).equals(laid_along(counts * 2, 0, states.shape))

    shape = (steps + 1, *states.shape)
    x = build.pad(build.reshape(x, (steps, samples, classes)), 0, 0, 1)
    emissions = build.where(
        build.iota(shape, 0, DType.I64) < laid_along(durations, 1, shape),
        build.gather(x, build.expand(states, shape), 2),
        build.expand(_only(is_last, x.dtype), shape),
    )
    losses = _losses(emissions, states, is_last, zero_infinity)
    if reduction == "mean":
        losses /= build.cast(counts.apply(Op.MAX, 1), losses.dtype)
    return rounded(reduced("ctc_loss", build.reshape(losses, tuple(batch)), reduction), self.dtype)


def _losses(emissions: Node, states: Node, is_last: Node, zero_infinity: bool) -> Node:
    def sweep_forwards(emissions: Node, states: Node) -> Node:
        return _arrivals(emissions, states, build.iota(states.shape, 1, DType.I32).equals(0))

    def rule(
        g: Node, losses: Node, emissions: Node, states: Node, is_last: Node
    ) -> list[Node | None]:
        """Minus the chance that an alignment is in each state at each time."""
        mirrored = build.flip(build.flip(emissions, 0), 2)
        backwards = _arrivals(mirrored, build.flip(states, 1), build.flip(is_last, 1))
        after = build.flip(build.flip(backwards, 0), 2)
        before = sweep_forwards(emissions, states)
        chance = (before + emissions + after + laid_along(losses, 1, emissions.shape)).apply(Op.EXP)
        return [chance * laid_along(-g, 1, emissions.shape), None, None]

    final = build.narrow(sweep_forwards(emissions, states), 0, emissions.shape[0] - 1, 1)
    final = build.reshape(final, states.shape)
    losses = -total(build.where(is_last, final, 0), [1])
    if zero_infinity:
        losses = build.where(losses.equals(math.inf), 0, losses)
    return with_rule(losses, [emissions, states, is_last], rule)


def _arrivals(emissions: Node, states: Node, is_first: Node) -> Node:
    """The forward variables: the log-probability of each state at each time, before emission."""
    # A state is reached from two back, from one back, and from itself. The first of those skips a
    # blank, which is allowed only between different labels.
    may_skip = build.spread(states.apply(Op.NE, padded(states, 1, 2, -2)), [2], (*states.shape, 3))
    is_allowed = may_skip | (build.iota(may_skip.shape, 2, DType.I32) > 0)
    first = _only(is_first, emissions.dtype)
    score, emission, mask = map(control.parameter_like, (first, first, is_allowed))
    origins = build.window(build.pad(score, 1, 2, 0, -math.inf), 1, 3)
    arrival = _log_total(build.where(mask, origins, -math.inf))
    carry = control.Carry(score, first, arrival + emission)
    loop = control.loop([carry], {emission: emissions}, {mask: is_allowed}, emissions.shape[0])
    return control.stacked(loop, arrival)


def _only(is_possible: Node, dtype: DType) -> Node:
    """0 for what is certain and -inf for what is impossible: a mask in log space."""
    return build.where(is_possible, constant(0, is_possible.shape, dtype), -math.inf)


def _log_total(x: Node) -> Node:
    """logsumexp over the last axis, with a gradient of zero where all is -inf."""
    last = [len(x.shape) - 1]
    shift = build.reduce(x, Op.MAX, last)
    shift = build.where(shift.equals(-math.inf), 0, shift)
    powers = (x - build.spread(shift, last, x.shape)).apply(Op.EXP)
    value = total(powers, last).apply(Op.LOG) + shift
    return with_rule(
        value,
        [x],
        lambda g, _, x: [probabilities(x, last, masked=True) * build.spread(g, last, x.shape)],
    )


def _labels(targets: Tensor, lengths: Lengths, samples: int, steps: int) -> tuple[Node, Node]:
    """A row of labels for each sample, and how many of them count."""
    labels = _integers("targets", targets)
    if len(labels.shape) == 2 and labels.shape[0] == samples:
        return labels, _lengths("target_lengths", lengths, samples, labels.shape[1])
    if len(labels.shape) != 1:
        raise ShapeError(
            f"ctc_loss needs targets of shape ({samples}, longest), or with one axis, "
            f"got {labels.shape}"
        )
    counts = _lengths("target_lengths", lengths, samples, labels.size)
    needed = total(counts, [0])
    message = f"ctc_loss: target_lengths add up to {{}}, but targets has only {labels.size} labels"
    counts = check(counts, needed > labels.size, ValueError, message, needed)
    # One label more than there are steps already cannot be aligned, so no row needs more.
    shape = (samples, minimum(labels.size, steps + 1))
    starts = build.scan(counts, Op.ADD, 0) - counts
    index = laid_along(starts, 0, shape) + build.iota(shape, 1, DType.I64)
    rows = build.reshape(taken(labels, 0, build.reshape(index, (index.size,))), shape)
    return rows, counts.apply(Op.MIN, shape[1])


def _lengths(role: str, given: Lengths, samples: int, longest: int) -> Node:
    lengths = _integers(role, given if isinstance(given, Handle) else Handle(given))
    if lengths.size != samples:
        raise ShapeError(
            f"ctc_loss needs one of {role} for each of {samples} samples, got {lengths.size}"
        )
    lengths = build.reshape(lengths, (samples,))
    outside = (lengths < 0) | (lengths > longest)
    culprit = build.reduce(build.where(outside, lengths, DType.I64.bounds[0]), Op.MAX, [0])
    message = f"ctc_loss: {role} must be from 0 to {longest}, got {{}}"
    return check(lengths, build.reduce(outside, Op.MAX, [0]), ValueError, message, culprit)


def _integers(role: str, tensor: Handle) -> Node:
    node = array_node("ctc_loss", tensor)
    if node.size and not node.dtype.is_integer:
        raise DTypeError(f"ctc_loss needs integers as {role}, got {node.dtype}; cast with .to()")
    return build.cast(node, DType.I64)
