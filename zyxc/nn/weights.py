"""The starting values of layers' parameters."""

from typing import NamedTuple

from zyxc.backends.devices import canonical_device
from zyxc.errors import DTypeError
from zyxc.graph.dtypes import AnyDType, DType, as_dtype
from zyxc.nn.state import Parameter, filled_state
from zyxc.tensor.tensor import Tensor


class Maker(NamedTuple):
    """Makes the parameters of one layer, on its device and in its dtype."""

    device: str | None
    dtype: DType

    @classmethod
    def of(cls, layer: object, device: str | None, dtype: AnyDType | None) -> "Maker":
        wanted = DType.F32 if dtype is None else as_dtype(dtype)
        if not wanted.is_float:
            raise DTypeError(f"{type(layer).__name__}: dtype must be a float type, got {wanted}")
        return cls(None if device is None else canonical_device(device), wanted)

    def parameter(self, value: Tensor) -> Tensor:
        return Parameter(value, self.dtype, self.device)

    def uniform(self, bound: float, *shape: int) -> Tensor:
        return self.parameter(
            Tensor.uniform_(*shape, from_=-bound, to_=bound, dtype=self.dtype.accumulator)
        )

    def for_fan_in(self, fan_in: int, *shape: int) -> Tensor:
        """PyTorch's default: Kaiming's uniform rule with a slope of √5."""
        return self.uniform(fan_in**-0.5 if fan_in else 0.0, *shape)

    def xavier(self, rows: int, columns: int) -> Tensor:
        return self.uniform((6 / (rows + columns)) ** 0.5, rows, columns)

    def filled(self, value: float, *shape: int) -> Tensor:
        return filled_state(value, shape, self.dtype, self.device)
