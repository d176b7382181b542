"""Parameters that share a learning rate and options."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from zyxc.errors import ShapeError
from zyxc.graph.dtypes import DType
from zyxc.nn.arguments import require_between
from zyxc.nn.state import filled_state
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.recording import thread

Options: TypeAlias = Mapping[str, Any]

RATE = "learning_rate"
RATE_NAMES = (RATE, "lr")


class ParameterGroup:
    """Its settings read as attributes or as keys. Only the learning rate can be set."""

    learning_rate: Any  # reads as a float; takes a number or a tensor
    _rate: Tensor
    _options: dict[str, Any]
    _parameters: list[Tensor]
    _has_own_rate: bool

    def __init__(
        self, parameters: list[Tensor], rate: float, options: Options, has_own_rate: bool
    ) -> None:
        require_between("optimizer", 0, learning_rate=rate)
        vars(self).update(
            # A tensor, so that a frozen tape reads its value of the moment.
            _rate=filled_state(rate, (), DType.F64),
            _options=dict(options),
            _parameters=parameters,
            _has_own_rate=has_own_rate,
        )

    def __getitem__(self, name: str) -> Any:
        if name in RATE_NAMES:
            return self._rate.item()
        return list(self._parameters) if name == "params" else self._options[name]

    def __getattr__(self, name: str) -> Any:
        if name not in (*RATE_NAMES, "params", *vars(self).get("_options", ())):
            raise AttributeError(f"a parameter group has no setting {name!r}")
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in RATE_NAMES:
            raise AttributeError(
                f"{name} cannot be set, since a frozen tape would not see the change; "
                "only learning_rate can. Give it to a new optimizer instead"
            )
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ShapeError(f"learning_rate must be one number, got shape {value.shape}")
            if thread.open:  # computed on the tape, and so by every replay
                self._rate.assign(Tensor(value, DType.F64).reshape(()))
                return
            value = value.item()
        require_between("optimizer", 0, learning_rate=value)
        self._rate.assign(float(value))

    __setattr__ = __setitem__

    def __repr__(self) -> str:
        settings = {RATE: self[RATE], **self._options}
        return f"ParameterGroup({', '.join(f'{k}={v!r}' for k, v in settings.items())})"
