"""RNN, GRU and LSTM. Each direction is one `scan` over time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from zyxc.onnx.ops.activations import elu, hard_sigmoid, leaky_relu, thresholded_relu
from zyxc.onnx.table import op
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.transforms.control import scan

_Name: TypeAlias = Literal[
    "Affine",
    "Elu",
    "HardSigmoid",
    "LeakyRelu",
    "Relu",
    "ScaledTanh",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
]
_Activation: TypeAlias = Callable[[Tensor], Tensor]
# From the direction's number, one step's projected input and the state, to the next state.
_Cell: TypeAlias = Callable[[int, Tensor, list[Tensor]], list[Tensor]]

# Each function, and the settings that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "Affine": (lambda x, alpha=1.0, beta=0.0: x * alpha + beta, ("alpha", "beta")),
    "Elu": (elu, ("alpha",)),
    "HardSigmoid": (hard_sigmoid, ("alpha", "beta")),
    "LeakyRelu": (leaky_relu, ("alpha",)),
    "Relu": (Tensor.relu, ()),
    "ScaledTanh": (lambda x, alpha=1.0, beta=1.0: (x * beta).tanh() * alpha, ("alpha", "beta")),
    "Sigmoid": (Tensor.sigmoid, ()),
    "Softplus": (Tensor.softplus, ()),
    "Softsign": (Tensor.softsign, ()),
    "Tanh": (Tensor.tanh, ()),
    "ThresholdedRelu": (thresholded_relu, ("alpha",)),
}


class _Inputs(NamedTuple):
    x: Tensor
    weights: Tensor
    bias: Tensor | None  # of each direction's input projection
    lengths: Tensor | None


@dataclass(frozen=True)
class _Layer:
    """The attributes that the three ops have in common, and their sweep over time."""

    activation_alpha: list[float] | None = None
    activation_beta: list[float] | None = None
    activations: list[_Name] | None = None
    clip: float | None = None
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    hidden_size: int | None = None  # The weights tell it too.
    layout: Literal[0, 1] = 0  # 1 puts the batch first

    def functions(self, *defaults: _Name) -> list[list[_Activation]]:
        """For each direction. Those that take a setting consume its values in order."""
        waiting = {
            "alpha": [*(self.activation_alpha or ())],
            "beta": [*(self.activation_beta or ())],
        }
        found: list[_Activation] = []
        for function, keys in map(_ACTIVATIONS.__getitem__, self.activations or defaults * 2):
            settings = {key: waiting[key].pop(0) for key in keys if waiting[key]}
            found.append(functools.partial(function, **settings))
        return [found[: len(defaults)], found[len(defaults) :]]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else x.clamp(-self.clip, self.clip)

    def run(
        self, cell: _Cell, inputs: _Inputs, starts: list[Tensor | None], width: int
    ) -> tuple[Tensor, ...]:
        """Every step's output, and then each part of the last state."""
        x, outputs, ends = inputs.x.transpose(0, self.layout), [], []
        times = Tensor.arange(x.shape[0]).reshape(x.shape[0], 1, 1)
        is_live = None if inputs.lengths is None else times < inputs.lengths.unsqueeze(1)
        for side, weight in enumerate(inputs.weights):
            zeros = x.new_zeros(x.shape[1], width)
            state = [zeros if each is None else each.select(self.layout, side) for each in starts]
            projected = x.linear(weight, None if inputs.bias is None else inputs.bias[side])
            step = functools.partial(_step, cell, side)
            reverse = bool(side) or self.direction == "reverse"
            state, output = scan(step, state, (projected, is_live), reverse=reverse)
            outputs.append(output)
            ends.append(state)
        stacked = Tensor.stack(outputs, 1)
        finals = (Tensor.stack(parts, self.layout) for parts in zip(*ends, strict=True))
        return stacked.permute(2, 0, 1, 3) if self.layout else stacked, *finals


def _step(
    cell: _Cell, side: int, state: list[Tensor], element: tuple[Tensor, Tensor | None]
) -> tuple[list[Tensor], Tensor]:
    """The next state and output. Past its length, a sequence keeps its state and gives zeros."""
    projected, is_live = element
    moved = cell(side, projected, state)
    if is_live is None:
        return moved, moved[0]
    kept = [Tensor.where(is_live, new, old) for new, old in zip(moved, state, strict=True)]
    return kept, Tensor.where(is_live, moved[0], 0)


def _summed_halves(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else Tensor.add(*bias.chunk(2, 1))


@op("RNN", passes_to=_Layer)
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = _Layer(**attributes)
    functions = layer.functions("Tanh")
    matrices = recurrence.unbind()

    def cell(side: int, projected: Tensor, state: list[Tensor]) -> list[Tensor]:
        return [functions[side][0](layer.clipped(projected + state[0].linear(matrices[side])))]

    inputs = _Inputs(x, weights, _summed_halves(bias), lengths)
    return layer.run(cell, inputs, [initial_h], recurrence.shape[-1])


@op("GRU", passes_to=_Layer)
def gru(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = _Layer(**attributes)
    functions = layer.functions("Sigmoid", "Tanh")
    width = recurrence.shape[-1]
    sizes = [2 * width, width]
    input_bias, own_bias = (None, None) if bias is None else bias.chunk(2, 1)
    matrices = [matrix.split(sizes) for matrix in recurrence]
    shifts = [[None, None]] * 2 if own_bias is None else [each.split(sizes) for each in own_bias]

    def cell(side: int, projected: Tensor, state: list[Tensor]) -> list[Tensor]:
        (hidden,), (gate, squash) = state, functions[side]
        for_gates, for_new = projected.split(sizes, -1)
        gates = for_gates + hidden.linear(matrices[side][0], shifts[side][0])
        update, reset = gate(layer.clipped(gates)).chunk(2, -1)
        if linear_before_reset:
            recalled = reset * hidden.linear(matrices[side][1], shifts[side][1])
        else:
            recalled = (reset * hidden).linear(matrices[side][1], shifts[side][1])
        return [(1 - update) * squash(layer.clipped(for_new + recalled)) + update * hidden]

    inputs = _Inputs(x, weights, input_bias, lengths)
    return layer.run(cell, inputs, [initial_h], width)


@op("LSTM", passes_to=_Layer)
def lstm(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = _Layer(**attributes)
    functions = layer.functions("Sigmoid", "Tanh", "Tanh")
    matrices = recurrence.unbind()

    def cell(side: int, projected: Tensor, state: list[Tensor]) -> list[Tensor]:
        (hidden, memory), (gate, squash, reveal) = state, functions[side]
        *sums, candidate = (projected + hidden.linear(matrices[side])).chunk(4, -1)

        def opened(at: int, seen: Tensor) -> Tensor:
            total = sums[at]
            if peepholes is not None:
                total = total + peepholes[side].chunk(3)[at] * seen
            return gate(layer.clipped(total))

        # ONNX orders the gates as input, output, forget.
        admitted = opened(0, memory)
        kept = 1 - admitted if input_forget else opened(2, memory)
        memory = kept * memory + admitted * squash(layer.clipped(candidate))
        return [opened(1, memory) * reveal(memory), memory]

    inputs = _Inputs(x, weights, _summed_halves(bias), lengths)
    return layer.run(cell, inputs, [initial_h, initial_c], recurrence.shape[-1])
