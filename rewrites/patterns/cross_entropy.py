"""Softmax with cross-entropy: each sample's loss, alone or with the gradient of its logits."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import zyxc
from zyxc import DType, Kernel, Tensor

_IGNORED = -100


def register() -> None:
    logits, labels = np.empty((2, 3), np.float32), np.empty(2, np.int64)
    zyxc.register_pattern("softmax-cross-entropy", _losses, [logits, labels], _kernel, "c")
    example = [logits, labels, np.empty(2, np.float32)]
    zyxc.register_pattern("softmax-cross-entropy/gradient", _with_gradient, example, _kernel, "c")


def _losses(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.cross_entropy(labels, ignore_index=_IGNORED, reduction="none")


def _with_gradient(logits: Tensor, labels: Tensor, upstream: Tensor) -> list[Tensor]:
    if upstream.shape != labels.shape:
        raise ValueError("each loss needs a gradient of its own")
    with zyxc.Tape() as tape:
        losses = _losses(logits, labels)
        return [*tape.gradient((losses * upstream).sum(), [logits]), losses]


def _kernel(match: Any) -> Kernel:
    kernel = Kernel()
    logits, labels, *upstream = (kernel.input(each.shape, each.dtype) for each in match.inputs)
    *gradient, losses = (kernel.output(each.shape, each.dtype) for each in match.outputs)
    samples, classes = logits.shape
    for sample in kernel.groups(samples):
        maxima = _accumulators(kernel, classes, -math.inf)
        for part, length in _vectors(kernel, classes):
            maxima[length].assign(maxima[length].maximum(logits[sample, part]))
        first, *others = (vector.max() for vector in maxima.values())
        row_max = first.maximum(*others) if others else first

        sums = _accumulators(kernel, classes, 0.0)
        for part, length in _vectors(kernel, classes):
            exp = (logits[sample, part] - row_max).exp()
            sums[length] += exp
            if gradient:
                gradient[0][sample, part] = exp
        row_sum: Any = sum(vector.sum() for vector in sums.values())

        is_counted = labels[sample] != _IGNORED
        label = kernel.where(is_counted, labels[sample], 0).to(DType.I32)
        # The plan raises for a label that is out of range, but perhaps only after this has run.
        clamped = label.clamp(0, classes - 1)
        picked = kernel.where(label == clamped, logits[sample, clamped] - row_max, 0.0)
        losses[sample] = kernel.where(is_counted, row_sum.log() - picked, 0.0)
        if gradient:
            inv_sum, weight = 1 / row_sum, kernel.where(is_counted, upstream[0][sample], 0.0)
            for part, length in _vectors(kernel, classes):
                predicted = gradient[0][sample, part] * inv_sum
                is_label = kernel.arange(length) + part.start == label
                gradient[0][sample, part] = (
                    kernel.where(is_label, predicted - 1, predicted) * weight
                )
    return kernel


def _vectors(kernel: Kernel, size: int) -> Iterator[tuple[slice, int]]:
    """Slices that cover `size` elements, each with its length."""
    lanes, rest = kernel.lanes, size % kernel.lanes
    for start in kernel.range(0, size - rest, lanes) if size >= lanes else ():
        yield slice(start, start + lanes), lanes
    if rest:
        yield slice(size - rest, size), rest


def _accumulators(kernel: Kernel, size: int, initial: float) -> dict[int, Any]:
    """One for each length that `_vectors` gives."""
    lengths = (min(size, kernel.lanes), size % kernel.lanes)
    return {length: kernel.variable(initial, length) for length in dict.fromkeys(lengths) if length}
