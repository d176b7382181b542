"""Bounding gradients. Tensors are values, so these return new ones."""

import math
from collections.abc import Iterable

from zyxc.errors import SettingError
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.tape import tensors_in


def grad_norm(gradients: Iterable[Tensor], norm_type: float = 2.0) -> Tensor:
    """The norm of all the gradients' elements together."""
    if not norm_type > 0:
        raise SettingError(f"norm_type must be positive or math.inf, got {norm_type}")
    parts = [g.to(g.dtype.accumulator) for g in tensors_in(gradients, "grad_norm") if g.numel()]
    if not parts:
        return Tensor(0.0)
    if norm_type == math.inf:
        return Tensor.stack([part.abs().max() for part in parts], 0).max()
    if norm_type == 2:
        return Tensor.stack([(part * part).sum() for part in parts], 0).sum().sqrt()
    total = Tensor.stack([part.abs().pow(norm_type).sum() for part in parts], 0).sum()
    return total.pow(1 / norm_type)


def clip_grad_norm(
    gradients: Iterable[Tensor], max_norm: float | Tensor, norm_type: float = 2.0
) -> list[Tensor]:
    """The gradients, scaled down alike if their joint norm is above `max_norm`.

    >>> [round(x, 3) for x in clip_grad_norm([Tensor([3.0, 4.0])], 1.0)[0].tolist()]
    [0.6, 0.8]
    """
    _require_limit("clip_grad_norm: max_norm", max_norm)
    parts = tensors_in(gradients, "clip_grad_norm")
    scale = (max_norm / (grad_norm(parts, norm_type) + 1e-6)).clamp(max=1.0)
    return [(part * scale).to(part.dtype) for part in parts]


def clip_grad_value(gradients: Iterable[Tensor], clip_value: float | Tensor) -> list[Tensor]:
    """The gradients, with every element brought within `±clip_value`."""
    _require_limit("clip_grad_value: clip_value", clip_value)
    parts = tensors_in(gradients, "clip_grad_value")
    return [part.clamp(-clip_value, clip_value) for part in parts]


def _require_limit(name: str, limit: float | Tensor) -> None:
    if not isinstance(limit, Tensor) and not limit >= 0:
        raise SettingError(f"{name} must be at least 0, got {limit}")
