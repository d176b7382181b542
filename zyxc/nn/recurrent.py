"""Recurrent layers and their cells. A layer is one `scan` over time."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from zyxc.errors import DTypeError, ShapeError
from zyxc.graph.dtypes import AnyDType
from zyxc.graph.node import Shape
from zyxc.nn.arguments import require_between, require_choice, require_sizes
from zyxc.nn.module import Module
from zyxc.nn.weights import Maker
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.transforms.control import scan

State: TypeAlias = tuple[Tensor, ...]  # the hidden state, then an LSTM's cell state


def elman_step(projected: Tensor, state: State, weight_hh: Tensor, nonlinearity: str) -> State:
    total = projected + state[0].linear(weight_hh)
    return (total.tanh() if nonlinearity == "tanh" else total.relu(),)


def lstm_step(
    projected: Tensor, state: State, weight_hh: Tensor, weight_hr: Tensor | None = None
) -> State:
    hidden, cell = state
    admit, keep, candidate, emit = (projected + hidden.linear(weight_hh)).chunk(4, -1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    hidden = emit.sigmoid() * cell.tanh()
    return hidden if weight_hr is None else hidden.linear(weight_hr), cell


def gru_step(
    projected: Tensor, state: State, weight_hh: Tensor, bias_hh: Tensor | None = None
) -> State:
    (hidden,) = state
    seen, known = projected.chunk(3, -1), hidden.linear(weight_hh, bias_hh).chunk(3, -1)
    reset, keep = (seen[0] + known[0]).sigmoid(), (seen[1] + known[1]).sigmoid()
    candidate = (seen[2] + reset * known[2]).tanh()
    return (candidate + keep * (hidden - candidate),)


def sweep(
    step: Callable[..., State], projected: Tensor, state: State, rest: Sequence[Any], reverse: bool
) -> tuple[State, Tensor]:
    """The last state, and the hidden state at each time. `rest` are `step`'s further arguments."""

    def body(state: State, projected: Tensor) -> tuple[State, Tensor]:
        state = step(projected, state, *rest)
        return state, state[0]

    last, outputs = scan(body, state, projected, reverse=reverse)
    return last, outputs


class _Recurrence(Module):
    """The weights of one step, and the checks that cells and layers share."""

    _gates: ClassVar[int]

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        require_sizes(self, input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    @property
    def _state_sizes(self) -> tuple[int, ...]:
        return (self.hidden_size,)

    def _make_weights(self, make: Maker, suffix: str, input_size: int) -> None:
        rows, width = self._gates * self.hidden_size, self._state_sizes[0]
        shapes: dict[str, Shape] = {"weight_ih": (rows, input_size), "weight_hh": (rows, width)}
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if width != self.hidden_size:
            shapes["weight_hr"] = (width, self.hidden_size)
        for name, shape in shapes.items():
            setattr(self, name + suffix, make.for_fan_in(self.hidden_size, *shape))

    def _weight(self, name: str, suffix: str) -> Any:
        return getattr(self, name + suffix, None)

    def _projected(self, x: Tensor, suffix: str) -> Tensor:
        """The part of the gates that does not depend on the state."""
        bias = self._weight("bias_ih", suffix)
        if self.bias:
            bias = bias + self._weight("bias_hh", suffix)
        return x.linear(self._weight("weight_ih", suffix), bias)

    def _step(self, projected: Tensor, state: State, suffix: str) -> State:
        raise NotImplementedError

    def _require_input(self, x: Tensor, rank: int, layout: str) -> None:
        if x.ndim not in (rank - 1, rank) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} needs an input of ({layout}, {self.input_size}), "
                f"with or without the batch, got {x.shape}"
            )

    def _first_state(self, given: Any, leading: Shape, x: Tensor) -> State:
        shapes = [(*leading, size) for size in self._state_sizes]
        if given is None:
            return tuple(Tensor.zeros(shape, dtype=x.dtype) for shape in shapes)
        state = tuple(given) if isinstance(given, Sequence) else (given,)
        if len(state) != len(shapes) or not all(isinstance(part, Tensor) for part in state):
            wanted = "a pair of tensors (h, c)" if len(shapes) == 2 else "one tensor"
            raise DTypeError(
                f"{type(self).__name__} needs {wanted} as its state, got {type(given).__name__}"
            )
        for part, shape in zip(state, shapes, strict=True):
            if part.shape != shape:
                raise ShapeError(
                    f"{type(self).__name__} needs a state of {shape} for an input of {x.shape}, "
                    f"got {part.shape}; leave it out to start from zeros"
                )
        return state


class _ElmanStep(_Recurrence):
    _gates = 1
    nonlinearity: str

    def _step(self, projected: Tensor, state: State, suffix: str) -> State:
        return elman_step(projected, state, self._weight("weight_hh", suffix), self.nonlinearity)


class _LSTMStep(_Recurrence):
    _gates = 4
    proj_size = 0

    @property
    def _state_sizes(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _step(self, projected: Tensor, state: State, suffix: str) -> State:
        weights = self._weight("weight_hh", suffix), self._weight("weight_hr", suffix)
        return lstm_step(projected, state, *weights)


class _GRUStep(_Recurrence):
    _gates = 3

    def _projected(self, x: Tensor, suffix: str) -> Tensor:
        # The reset gate scales the state's bias too, so that one cannot be added beforehand.
        return x.linear(self._weight("weight_ih", suffix), self._weight("bias_ih", suffix))

    def _step(self, projected: Tensor, state: State, suffix: str) -> State:
        weights = self._weight("weight_hh", suffix), self._weight("bias_hh", suffix)
        return gru_step(projected, state, *weights)


class _Cell(_Recurrence):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._make_weights(Maker.of(self, device, dtype), "", input_size)

    def forward(self, x: Tensor, hx: Any = None) -> Any:
        self._require_input(x, 2, "batch")
        state = self._first_state(hx, x.shape[:-1], x)
        return _alone_or_pair(self._step(self._projected(x, ""), state, ""))


class _Layers(_Recurrence):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        require_sizes(self, num_layers=num_layers)
        require_between(self, 0, 1, dropout=dropout)
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = dropout, bidirectional
        make, width = Maker.of(self, device, dtype), len(self._directions) * self._state_sizes[0]
        for layer in range(num_layers):
            for direction in self._directions:
                self._make_weights(make, f"_l{layer}{direction}", width if layer else input_size)

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def forward(self, x: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        """The last layer's output at every step, and every layer's state after the last step."""
        self._require_input(x, 3, "batch, time" if self.batch_first else "time, batch")
        is_swapped = self.batch_first and x.ndim == 3
        steps = x.transpose(0, 1) if is_swapped else x
        if steps.shape[0] < 1:
            raise ShapeError(f"{type(self).__name__} needs at least one time step, got {x.shape}")
        passes = self.num_layers * len(self._directions)
        first = self._first_state(hx, (passes, *steps.shape[1:-1]), x)
        last: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                steps = steps.dropout(self.dropout, self.dropout > 0 and self.training)
            outputs = []
            for direction in self._directions:
                state = tuple(part[len(last)] for part in first)
                projected = self._projected(steps, suffix := f"_l{layer}{direction}")
                state, output = sweep(self._step, projected, state, [suffix], bool(direction))
                outputs.append(output)
                last.append(state)
            steps = Tensor.cat(outputs, -1)
        final = tuple(Tensor.stack(parts, 0) for parts in zip(*last, strict=True))
        return steps.transpose(0, 1) if is_swapped else steps, _alone_or_pair(final)


class RNNCell(_ElmanStep, _Cell):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        require_choice(self, ("tanh", "relu"), nonlinearity=nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity


class LSTMCell(_LSTMStep, _Cell):
    pass


class GRUCell(_GRUStep, _Cell):
    pass


class RNN(_ElmanStep, _Layers):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        require_choice(self, ("tanh", "relu"), nonlinearity=nonlinearity)
        layout = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *layout, device, dtype)
        self.nonlinearity = nonlinearity


class LSTM(_LSTMStep, _Layers):
    """Long short-term memory over `(batch, time, features)`.

    >>> output, (hidden, cell) = LSTM(4, 8)(Tensor.ones(2, 5, 4))
    >>> output.shape, hidden.shape
    ((2, 5, 8), (1, 2, 8))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: AnyDType | None = None,
    ) -> None:
        require_sizes(self, 0, proj_size=proj_size)
        require_sizes(self, proj_size + 1, hidden_size=hidden_size)
        self.proj_size = proj_size
        layout = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *layout, device, dtype)


class GRU(_GRUStep, _Layers):
    pass


def _alone_or_pair(state: State) -> Tensor | State:
    return state[0] if len(state) == 1 else state
