"""Initializers. Each assigns new values to a tensor and returns it."""

import math
from statistics import NormalDist

from zyxc.errors import DTypeError, SettingError, ShapeError
from zyxc.graph.ops import Op
from zyxc.nn.arguments import require_between, require_choice
from zyxc.nn.state import Parameter
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.recording import repoint, thread

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_PARTS = {Op.SLICE, Op.PERMUTE, Op.RESHAPE, Op.GATHER, Op.DETACH}
_LINEAR = ["linear", *(f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3))]
_GAINS = dict.fromkeys([*_LINEAR, "sigmoid"], 1.0) | {"tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance through `nonlinearity`; `param` is a leaky slope."""
    require_choice("calculate_gain", [*_GAINS, "leaky_relu"], nonlinearity=nonlinearity)
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    return _GAINS[nonlinearity]


def constant_(tensor: Tensor, val: float) -> Tensor:
    return _set(tensor, Tensor.full(tensor.shape, val, dtype=tensor.dtype))


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    return _drawn(tensor, Tensor.uniform_(tensor.shape, from_=a, to_=b))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    require_between("normal_", 0, std=std)
    return _drawn(tensor, Tensor.randn(tensor.shape) * std + mean)


def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """A normal distribution, kept between the values `a` and `b`."""
    if not (a < b and std > 0):
        raise SettingError(f"trunc_normal_ needs a < b and std > 0, got {a}, {b} and {std}")
    # Staying inside ±1 keeps erfinv finite, which would otherwise put a draw far out at a bound.
    edge = 1 - 2**-24
    low, high = (2 * NormalDist(mean, std).cdf(bound) - 1 for bound in (a, b))
    shares = Tensor.uniform_(tensor.shape, from_=low, to_=high).clamp(-edge, edge)
    return _drawn(tensor, (shares.erfinv() * (std * math.sqrt(2)) + mean).clamp(a, b))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return _uniform_of(tensor, _xavier_deviation(tensor, gain))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return normal_(tensor, 0.0, _xavier_deviation(tensor, gain))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return _uniform_of(tensor, _kaiming_deviation(tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    return normal_(tensor, 0.0, _kaiming_deviation(tensor, a, mode, nonlinearity))


def _xavier_deviation(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _kaiming_deviation(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(tensor)
    require_choice("Kaiming initialization", fans, mode=mode)
    return calculate_gain(nonlinearity, slope) / math.sqrt(fans[mode])


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ShapeError(
            f"Xavier and Kaiming initialization need a weight of two or more axes, got shape "
            f"{tensor.shape}; use zeros_ or uniform_ for a bias"
        )
    outputs, inputs, *window = (max(size, 1) for size in tensor.shape)
    return {"fan_in": inputs * math.prod(window), "fan_out": outputs * math.prod(window)}


def _uniform_of(tensor: Tensor, deviation: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * deviation, math.sqrt(3) * deviation)


def _drawn(tensor: Tensor, value: Tensor) -> Tensor:
    if not tensor.dtype.is_float:
        raise DTypeError(f"random initialization needs a float tensor, got {tensor.dtype}")
    return _set(tensor, value)


def _set(tensor: Tensor, value: Tensor) -> Tensor:
    node = tensor._node
    if node.op in _PARTS and not (tensor._role and tensor._role.store):
        raise DTypeError(
            "a slice or a view is a tensor of its own, so initializing it would not change its "
            "source; write bias.assign(bias.index_put(slice(2, 4), values)), or clone() it first"
        )
    value = Tensor(value, tensor.dtype, node.device)
    if thread.open and tensor._created_at < 0 and _is_new_and_unused(tensor):
        # A layer is being built on the tape. A recorded assign would reset it on every replay.
        repoint(tensor, Parameter(value)._node)
        return tensor
    return tensor.assign(value)


def _is_new_and_unused(tensor: Tensor) -> bool:
    return tensor._node.serial > thread.open[0].start and not any(
        recording.values_of(tensor) for recording in thread.open
    )
