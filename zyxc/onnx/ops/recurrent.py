"""RNN, GRU and LSTM, unrolled over time."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from zyxc.onnx.ops.activations import elu, hard_sigmoid, leaky_relu, thresholded_relu
from zyxc.onnx.table import op
from zyxc.tensor.tensor import Tensor

_Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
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


def _activations(
    names: Sequence[str], alphas: list[float] | None, betas: list[float] | None
) -> list[_Activation]:
    """Those that take a setting consume its values in order."""
    waiting = {"alpha": list(alphas or ()), "beta": list(betas or ())}
    functions: list[_Activation] = []
    for function, keys in map(_ACTIVATIONS.__getitem__, names):
        settings = {key: waiting[key].pop(0) for key in keys if waiting[key]}
        functions.append(functools.partial(function, **settings))
    return functions


def _clipped(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else x.clamp(-limit, limit)


class _Layer(NamedTuple):
    """What the three ops have in common."""

    x: Tensor
    weights: Tensor
    bias: Tensor | None  # of each direction's input projection
    lengths: Tensor | None
    direction: _Direction
    is_batch_first: bool

    def run(self, cell: _Cell, starts: list[Tensor | None], width: int) -> tuple[Tensor, ...]:
        """Every step's output, and then each part of the last state."""
        x = self.x.transpose(0, 1) if self.is_batch_first else self.x
        side_axis, outputs, ends = int(self.is_batch_first), [], []
        for side, weight in enumerate(self.weights):
            zeros = x.new_zeros(x.shape[1], width)
            state = [zeros if each is None else each.select(side_axis, side) for each in starts]
            projected = x.linear(weight, None if self.bias is None else self.bias[side])
            steps, state = self._sweep(cell, side, projected, state)
            outputs.append(Tensor.stack(steps) if steps else x.new_zeros(0, *zeros.shape))
            ends.append(state)
        stacked = Tensor.stack(outputs, 1)
        finals = (Tensor.stack(parts, side_axis) for parts in zip(*ends, strict=True))
        return stacked.permute(2, 0, 1, 3) if self.is_batch_first else stacked, *finals

    def _sweep(
        self, cell: _Cell, side: int, projected: Tensor, state: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        order, steps = -1 if side or self.direction == "reverse" else 1, []
        for time in range(len(projected))[::order]:
            moved = cell(side, projected[time], state)
            if self.lengths is None:
                state = moved
                steps.append(moved[0])
                continue
            is_live = (self.lengths > time).unsqueeze(1)
            state = [Tensor.where(is_live, new, old) for new, old in zip(moved, state, strict=True)]
            steps.append(Tensor.where(is_live, moved[0], 0))
        return steps[::order], state


def _summed_halves(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else Tensor.add(*bias.chunk(2, 1))


@op("RNN")
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[_Name] | None = None,
    clip: float | None = None,
    direction: _Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    functions = _activations(activations or ["Tanh"] * 2, activation_alpha, activation_beta)
    matrices = recurrence.unbind()

    def cell(side: int, projected: Tensor, state: list[Tensor]) -> list[Tensor]:
        return [functions[side](_clipped(projected + state[0].linear(matrices[side]), clip))]

    layer = _Layer(x, weights, _summed_halves(bias), lengths, direction, bool(layout))
    return layer.run(cell, [initial_h], recurrence.shape[-1])


@op("GRU")
def gru(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[_Name] | None = None,
    clip: float | None = None,
    direction: _Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    names = activations or ["Sigmoid", "Tanh"] * 2
    functions = _activations(names, activation_alpha, activation_beta)
    width = recurrence.shape[-1]
    sizes = [2 * width, width]
    input_bias, own_bias = (None, None) if bias is None else bias.chunk(2, 1)
    matrices = [matrix.split(sizes) for matrix in recurrence]
    shifts = [[None, None]] * 2 if own_bias is None else [each.split(sizes) for each in own_bias]

    def cell(side: int, projected: Tensor, state: list[Tensor]) -> list[Tensor]:
        (hidden,), (gate, squash) = state, functions[2 * side : 2 * side + 2]
        for_gates, for_new = projected.split(sizes, -1)
        gates = for_gates + hidden.linear(matrices[side][0], shifts[side][0])
        update, reset = gate(_clipped(gates, clip)).chunk(2, -1)
        if linear_before_reset:
            recalled = reset * hidden.linear(matrices[side][1], shifts[side][1])
        else:
            recalled = (reset * hidden).linear(matrices[side][1], shifts[side][1])
        return [(1 - update) * squash(_clipped(for_new + recalled, clip)) + update * hidden]

    layer = _Layer(x, weights, input_bias, lengths, direction, bool(layout))
    return layer.run(cell, [initial_h], width)


@op("LSTM")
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
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[_Name] | None = None,
    clip: float | None = None,
    direction: _Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    names = activations or ["Sigmoid", "Tanh", "Tanh"] * 2
    functions = _activations(names, activation_alpha, activation_beta)
    matrices = recurrence.unbind()

    def cell(side: int, projected: Tensor, state: list[Tensor]) -> list[Tensor]:
        (hidden, memory), (gate, squash, reveal) = state, functions[3 * side : 3 * side + 3]
        *sums, candidate = (projected + hidden.linear(matrices[side])).chunk(4, -1)

        def opened(at: int, seen: Tensor) -> Tensor:
            peeped = (
                sums[at] if peepholes is None else sums[at] + peepholes[side].chunk(3)[at] * seen
            )
            return gate(_clipped(peeped, clip))

        # ONNX orders the gates as input, output, forget.
        admitted = opened(0, memory)
        kept = 1 - admitted if input_forget else opened(2, memory)
        memory = kept * memory + admitted * squash(_clipped(candidate, clip))
        return [opened(1, memory) * reveal(memory), memory]

    layer = _Layer(x, weights, _summed_halves(bias), lengths, direction, bool(layout))
    return layer.run(cell, [initial_h, initial_c], recurrence.shape[-1])
