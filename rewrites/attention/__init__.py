"""Tiled attention, forward and backward, in memory that grows linearly with the length."""

import functools
import math
from typing import Any

import numpy as np

import zyxc
from zyxc import Kernel, Tensor
from zyxc.kernel.index import ceil_div
from zyxc.rewrites.attention import gpu
from zyxc.rewrites.attention.backward import backward
from zyxc.rewrites.attention.forward import forward
from zyxc.rewrites.attention.operands import Mask, Variant

# A softmax written by hand and scaled_dot_product_attention differ only in rows that a mask hides.
_VARIANTS = {
    "": Variant(Mask.NONE),
    "/causal": Variant(Mask.CAUSAL),
    "/masked": Variant(Mask.KEEP, spares_hidden_rows=True),
    "/biased": Variant(Mask.ADD, spares_hidden_rows=True),
    "/where": Variant(Mask.KEEP),
    "/filled": Variant(Mask.FILL),
    "/added": Variant(Mask.ADD),
}
# Those that are also looked for without an axis of heads. Each one adds to the time of a freeze.
_FLAT = ("", "/causal", "/filled")
# Vector operations that one core issues in a second, as for generated kernels.
_RATE = 6e9
_SOFTMAX_OPERATIONS = 24
_TRANSPOSE_OPERATIONS = 12


def register() -> None:
    space = {"vectors": [2, 3, 4], "keys_per_block": [64, 128, 32]}
    for rank, kind, suffixes in ((4, "attention", _VARIANTS), (3, "attention/flat", _FLAT)):
        operand = np.empty((2, 3, 5, 7)[-rank:], np.float32)
        for suffix in suffixes:
            variant = _VARIANTS[suffix]
            dtype = np.float32 if variant.mask is Mask.ADD else np.bool
            mask: list[Any] = [np.empty((2, 3, 5, 5)[-rank:], dtype)] * variant.mask.is_input
            for ending, reference, further in (
                ("", _attention, []),
                ("/backward", _gradients, [operand]),
            ):
                zyxc.register_pattern(
                    f"{kind}{suffix}{ending}",
                    functools.partial(reference, variant),
                    [0.5, operand, operand, operand, *mask, *further],
                    functools.partial(_kernel, variant),
                    space=space,
                    any_broadcast=True,
                    when=functools.partial(_is_supported, variant),
                    estimate=functools.partial(_seconds, variant),
                )


def _attention(
    variant: Variant, scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Any = None
) -> Tensor:
    if variant.spares_hidden_rows or mask is None:
        is_causal, is_grouped = variant.mask is Mask.CAUSAL, 1 < k.shape[-3] < q.shape[-3]
        return q.scaled_dot_product_attention(
            k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
        )
    scores = q @ k.transpose(-1, -2) * scale
    if variant.mask is Mask.KEEP:
        scores = Tensor.where(mask, scores, -math.inf)
    else:
        scores = scores + mask if variant.mask is Mask.ADD else scores.masked_fill(mask, -math.inf)
    return scores.softmax(-1) @ v


def _gradients(variant: Variant, scale: float, *tensors: Tensor) -> list[Tensor]:
    *operands, upstream = tensors
    with zyxc.Tape() as tape:
        result = _attention(variant, scale, *operands)
        return tape.gradient((result * upstream).sum(), operands[:3])


def _kernel(variant: Variant, match: Any, **point: int) -> Kernel:
    is_backward = len(match.outputs) > 1
    if match.backend == "c":
        return (backward if is_backward else forward)(variant, match, **point)
    return (gpu.backward if is_backward else gpu.forward)(variant, match, **point)


def _is_supported(variant: Variant, match: Any) -> bool:
    """Only heads may be shared among the queries, and a mask has an entry for each key."""
    q, k, v, *others = (each.shape for each in match.inputs)
    fits = q[:-3] == k[:-3] and k[:-1] == v[:-1] and q[-3] % k[-3] == 0
    fits &= match.backend == "c" or gpu.has_room(match)
    if variant.mask.is_input:
        *leading, keys = others.pop(0)
        fits &= keys == k[-2] and all(own in (1, n) for own, n in zip(leading, q, strict=False))
    return bool(fits and all(upstream == (*q[:-1], v[-1]) for upstream in others))


def _seconds(variant: Variant, match: Any) -> float:
    """From a count of the kernel's vector operations."""
    if match.backend != "c":
        return gpu.seconds(variant, match)
    q, k, v = (each.shape for each in match.inputs[:3])
    (*heads, queries, width), keys, lanes = q, k[-2], match.vector_bytes // 4
    is_backward = len(match.outputs) > 1
    block = min(2, ceil_div(queries, lanes)) * lanes
    ends = range(block, queries + block, block)
    pairs = sum(min(end, keys) if variant.mask is Mask.CAUSAL else keys for end in ends)
    products = 3 * width + 2 * v[-1] if is_backward else width + v[-1]
    staged = (width + v[-1]) * (1 + is_backward) + keys * variant.mask.is_input
    operations = (
        pairs * (products + _SOFTMAX_OPERATIONS) + len(ends) * staged * _TRANSPOSE_OPERATIONS
    )
    groups = math.prod(k[:-2]) if is_backward else math.prod(heads) * len(ends)
    busiest = ceil_div(groups, match.threads) / groups
    return float(math.prod(heads) * operations * block / lanes * busiest / _RATE)
