"""Activations as modules.

Those that take `inplace` in PyTorch take it here. It permits reuse of the input's memory, which
the planner decides by itself; no tensor changes either way.
"""

from zyxc.graph.dtypes import AnyDType
from zyxc.nn.arguments import require_choice, require_sizes
from zyxc.nn.module import Module
from zyxc.nn.weights import Maker
from zyxc.tensor.tensor import Tensor


class _MayBeInPlace(Module):
    def __init__(self, inplace: bool = False) -> None:
        pass


class ReLU(_MayBeInPlace):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu()


class ReLU6(_MayBeInPlace):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu6()


class SELU(_MayBeInPlace):
    def forward(self, x: Tensor) -> Tensor:
        return x.selu()


class SiLU(_MayBeInPlace):
    def forward(self, x: Tensor) -> Tensor:
        return x.silu()


class Mish(_MayBeInPlace):
    def forward(self, x: Tensor) -> Tensor:
        return x.mish()


class Hardsigmoid(_MayBeInPlace):
    def forward(self, x: Tensor) -> Tensor:
        return x.hardsigmoid()


class Hardswish(_MayBeInPlace):
    def forward(self, x: Tensor) -> Tensor:
        return x.hardswish()


class Sigmoid(Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()


class Tanh(Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.tanh()


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return x.leaky_relu(self.negative_slope)


class PReLU(Module):
    """A leaky ReLU that learns its slope: one, or one for each channel of axis 1."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        require_sizes(self, num_parameters=num_parameters)
        self.num_parameters = num_parameters
        self.weight = Maker.of(self, device, dtype).filled(init, num_parameters)

    def forward(self, x: Tensor) -> Tensor:
        return x.prelu(self.weight)


class ELU(Module):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return x.elu(self.alpha)


class CELU(Module):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return x.celu(self.alpha)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        require_choice(self, ("none", "tanh"), approximate=approximate)
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return x.gelu(approximate=self.approximate)


class Softplus(Module):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Tensor) -> Tensor:
        return x.softplus(self.beta, self.threshold)


class Softmax(Module):
    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.dim)


class LogSoftmax(Module):
    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return x.log_softmax(self.dim)
