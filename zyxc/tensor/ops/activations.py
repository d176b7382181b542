"""Activation functions, each with a gradient that is short and does not overflow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from zyxc.errors import ShapeError
from zyxc.graph import build
from zyxc.graph.build import where
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.tensor.axes import along
from zyxc.tensor.handle import node_of, wrap
from zyxc.tensor.ops.mathematics import logistic
from zyxc.tensor.promotion import array_node, fractional, in_range, promoted, scalar_of, with_rule
from zyxc.tensor.tracing.subroutine import composite

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805
_GELU_CUBIC = 0.044715
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)


def _activation(
    self: Tensor,
    value: Callable[[Node], Node],
    gradient: Callable[[Node, Node], Node] | None = None,
) -> Tensor:
    """`value(x)`, rounded once, and differentiated as `gradient(g, x)` if that is given."""
    x, dtype = fractional(self)
    y = with_rule(value(x), [x], lambda g, y, x: [gradient(g, x)]) if gradient else value(x)
    return wrap(build.cast(y, dtype))


def relu(self: Tensor) -> Tensor:
    x = node_of(self)
    # The gradient reads the result, which the next layer keeps anyway, and not the input.
    return wrap(with_rule(x.like(0).apply(Op.MAX, x), [x], lambda g, y, x: [where(y <= 0, 0, g)]))


@composite
def sigmoid(self: Tensor) -> Tensor:
    return _activation(self, logistic)


def leaky_relu(self: Tensor, negative_slope: float = 0.01) -> Tensor:
    slope = scalar_of("leaky_relu", negative_slope)
    return _activation(
        self, lambda x: where(x > 0, x, x * slope), lambda g, x: where(x > 0, g, g * slope)
    )


def prelu(self: Tensor, weight: Tensor) -> Tensor:
    slopes, channels = array_node("prelu", weight), self.shape[1] if self.ndim > 1 else 1
    if len(slopes.shape) > 1 or slopes.size not in (1, channels):
        raise ShapeError(
            f"prelu got weights {slopes.shape} for the input {self.shape}; "
            f"give one slope, or one for each of the {channels} channels"
        )
    shape = (slopes.size, *[1] * (self.ndim - 2)) if self.ndim > 1 else ()
    x, slopes = promoted("prelu", self, wrap(build.reshape(slopes, shape)))
    return wrap(where(x > 0, x, x * slopes))


def _exponential_unit(self: Tensor, alpha: float, scale: float, rate: float) -> Tensor:
    def scaled(x: Node, factor: float) -> Node:
        return x if factor == 1 else x * factor

    def value(x: Node) -> Node:
        return scaled(where(x > 0, x, scaled(scaled(x, rate).apply(Op.EXPM1), alpha)), scale)

    def gradient(g: Node, x: Node) -> Node:
        # Keeping positive inputs out of exp keeps infinities out of higher derivatives.
        slope = scaled(scaled(where(x > 0, 0, x), rate).apply(Op.EXP), alpha * rate)
        return scaled(where(x > 0, g, g * slope), scale)

    return _activation(self, value, gradient)


def elu(self: Tensor, alpha: float = 1.0) -> Tensor:
    return _exponential_unit(self, scalar_of("elu", alpha), 1, 1)


def selu(self: Tensor) -> Tensor:
    return _exponential_unit(self, _SELU_ALPHA, _SELU_SCALE, 1)


def celu(self: Tensor, alpha: float = 1.0) -> Tensor:
    alpha = scalar_of("celu", alpha)
    if not alpha:
        raise ValueError("celu divides by alpha, which is 0; give another alpha, or use relu")
    return _exponential_unit(self, alpha, 1, 1 / alpha)


def _normal_share(x: Node) -> Node:
    return (x * math.sqrt(0.5)).apply(Op.ERF) * 0.5 + 0.5


def _gelu_gradient(g: Node, x: Node) -> Node:
    density = (x * x * -0.5).apply(Op.EXP) * (1 / math.sqrt(math.tau))
    return g * (_normal_share(x) + x * density)


def _approximate_cdf(x: Node) -> Node:
    """(1 + tanh(u)) / 2, written as sigmoid(2u): that is cheaper and does not cancel."""
    return logistic(x * (x * x * (_GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE))


def _approximate_gelu_gradient(g: Node, x: Node) -> Node:
    share, rate = _approximate_cdf(x), x * x * (3 * _GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE
    return g * (share + share * (1 - share) * x * rate)


@composite
def gelu(self: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return _activation(self, lambda x: x * _normal_share(x), _gelu_gradient)
    if approximate == "tanh":
        return _activation(self, lambda x: x * _approximate_cdf(x), _approximate_gelu_gradient)
    raise ValueError(f"gelu got approximate={approximate!r}; use 'none' or 'tanh'")


@composite
def silu(self: Tensor) -> Tensor:
    def gradient(g: Node, x: Node) -> Node:
        share = logistic(x)
        return g * share * (x * (1 - share) + 1)

    return _activation(self, lambda x: x / ((-x).apply(Op.EXP) + 1), gradient)


def _soft_ramp(x: Node) -> Node:
    return with_rule(x.apply(Op.EXP).apply(Op.LOG1P), [x], lambda g, y, x: [g * logistic(x)])


def softplus(self: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    beta, threshold = scalar_of("softplus", beta), scalar_of("softplus", threshold)

    def value(x: Node) -> Node:
        if beta == 1:
            return where(x > threshold, x, _soft_ramp(x))
        return where(x * beta > threshold, x, _soft_ramp(x * beta) / beta)

    return _activation(self, value)


def mish(self: Tensor) -> Tensor:
    def gradient(g: Node, x: Node) -> Node:
        share = _soft_ramp(x).apply(Op.TANH)
        return g * (share + x * logistic(x) * (1 - share * share))

    return _activation(self, lambda x: x * _soft_ramp(x).apply(Op.TANH), gradient)


def logsigmoid(self: Tensor) -> Tensor:
    return _activation(
        self,
        lambda x: x.apply(Op.MIN, 0) - _soft_ramp(-x.apply(Op.ABS)),
        lambda g, x: g * logistic(-x),
    )


def softsign(self: Tensor) -> Tensor:
    return _activation(self, lambda x: x / (x.apply(Op.ABS) + 1))


def tanhshrink(self: Tensor) -> Tensor:
    return _activation(self, lambda x: x - x.apply(Op.TANH))


def _clipped(x: Node, low: float, high: float) -> Node:
    return x.like(high).apply(Op.MIN, x.like(low).apply(Op.MAX, x))


def hardtanh(self: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    min_val, max_val = scalar_of("hardtanh", min_val), scalar_of("hardtanh", max_val)
    if min_val > max_val:
        raise ValueError(f"hardtanh got min_val={min_val} above max_val={max_val}; swap them")
    x = node_of(self)
    y = _clipped(x, in_range("hardtanh", min_val, x.dtype), in_range("hardtanh", max_val, x.dtype))
    return wrap(with_rule(y, [x], lambda g, y, x: [where((y <= min_val) | (y >= max_val), 0, g)]))


def relu6(self: Tensor) -> Tensor:
    return hardtanh(self, 0, 6)


def hardsigmoid(self: Tensor) -> Tensor:
    return _activation(
        self, lambda x: _clipped(x + 3, 0, 6) / 6, lambda g, x: where((x > -3) & (x < 3), g / 6, 0)
    )


def hardswish(self: Tensor) -> Tensor:
    return _activation(
        self,
        lambda x: x * _clipped(x + 3, 0, 6) / 6,
        lambda g, x: where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)),
    )


def hardshrink(self: Tensor, lambd: float = 0.5) -> Tensor:
    lambd = scalar_of("hardshrink", lambd)
    return _activation(self, lambda x: where(x.apply(Op.ABS) <= lambd, 0, x))


def softshrink(self: Tensor, lambd: float = 0.5) -> Tensor:
    lambd = scalar_of("softshrink", lambd)
    if lambd < 0:
        raise ValueError(f"softshrink got lambd={lambd}; make it 0 or more")
    return _activation(
        self, lambda x: where(x.apply(Op.ABS) <= lambd, 0, where(x > 0, x - lambd, x + lambd))
    )


def threshold(self: Tensor, threshold: float, value: float) -> Tensor:
    return self.masked_fill(self <= threshold, value)


def glu(self: Tensor, dim: int = -1) -> Tensor:
    x, dtype = fractional(self)
    x, axis = along("glu", x, dim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ShapeError(f"glu halves dim {dim} of {self.shape}, which is odd; make it even")
    gate = logistic(build.narrow(x, axis, half, half))
    return wrap(build.cast(build.narrow(x, axis, 0, half) * gate, dtype))
