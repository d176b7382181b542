"""Recurrent layers, which PyTorch would unroll while tracing.

One direction of one layer is an op of zyxc's own instead, and so is its gradient. Both exist only
to be traced and lowered to `scan`, so they have no kernels in PyTorch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from zyxc.nn.recurrent import State, elman_step, gru_step, lstm_step, sweep
from zyxc.pytorch.nodes import calls
from zyxc.pytorch.ops.table import lowers
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.tape import Tape

_STEPS: dict[str, Callable[..., State]] = {
    "lstm": lstm_step,
    "gru": gru_step,
    "rnn_tanh": functools.partial(elman_step, nonlinearity="tanh"),
    "rnn_relu": functools.partial(elman_step, nonlinearity="relu"),
}
_DTYPES = torch.float32, torch.float64

# The operands are the projected input, the first state, and the weights that a step takes.
_ARGUMENTS = "str cell, bool reverse, Tensor[] operands"
torch.library.define("zyxc::sweep", f"({_ARGUMENTS}) -> Tensor[]")
torch.library.define("zyxc::sweep_backward", f"({_ARGUMENTS}, Tensor[] gradients) -> Tensor[]")


def keep_loops(captured: fx.GraphModule) -> None:
    """Have Dynamo's graph call `zyxc::sweep` for its recurrent layers."""
    for node in calls(captured.graph, *(getattr(torch, cell) for cell in _STEPS)):
        if not node.kwargs:
            node.target, node.args = _layers, (node.target.__name__, *node.args)
    captured.recompile()


def _layers(cell: str, x: torch.Tensor, first: Any, weights: Sequence[Any], *settings: Any) -> Any:
    """`torch.lstm` and its like. What `zyxc::sweep` does not cover is left to be unrolled."""
    is_plain = x.is_cpu and x.dtype in _DTYPES and not torch.is_autocast_enabled("cpu")
    is_packed = isinstance(settings[0], Sequence)  # Its arguments come one place later.
    if is_packed or not is_plain or torch._C._are_functorch_transforms_active():
        return getattr(torch, cell)(x, first, weights, *settings)
    has_bias, depth, dropout, training, is_bidirectional, batch_first = settings
    directions = (False, True) if is_bidirectional else (False,)
    size, lasts = len(weights) // (depth * len(directions)), list[Any]()
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(depth):
        x, outputs = functional.dropout(x, dropout, training) if layer and dropout else x, []
        for reverse in directions:
            state = [part[len(lasts)] for part in (first if cell == "lstm" else [first])]
            weight_ih, weight_hh, *others = weights[len(lasts) * size :][:size]
            bias = others.pop(0) if has_bias else None
            if has_bias and cell != "gru":
                bias = bias + others.pop(0)
            operands = [functional.linear(x, weight_ih, bias), *state, weight_hh, *others]
            output, *state = torch.ops.zyxc.sweep(cell, reverse, operands)
            outputs.append(output)
            lasts.append(state)
        x = torch.cat(outputs, -1)
    finals = (torch.stack(parts) for parts in zip(*lasts, strict=True))
    return x.transpose(0, 1) if batch_first else x, *finals


def _parts(cell: str, operands: Sequence[Any]) -> tuple[Any, tuple[Any, ...], Sequence[Any]]:
    end = 3 if cell == "lstm" else 2
    return operands[0], tuple(operands[1:end]), operands[end:]


@lowers(torch.ops.zyxc.sweep)
def _sweep(cell: str, reverse: bool, operands: Sequence[Tensor]) -> list[Tensor]:
    """The output at every step, and the last state."""
    projected, first, weights = _parts(cell, operands)
    last, outputs = sweep(_STEPS[cell], projected, first, weights, reverse)
    return [outputs, *last]


@lowers(torch.ops.zyxc.sweep_backward)
def _sweep_backward(
    cell: str, reverse: bool, operands: Sequence[Tensor], gradients: Sequence[Tensor]
) -> list[Tensor]:
    sources = [operand.clone() for operand in operands]
    with Tape() as tape:
        pairs = zip(_sweep(cell, reverse, sources), gradients, strict=True)
        total = functools.reduce(Tensor.add, ((y * gradient).sum() for y, gradient in pairs))
        return tape.gradient(total, sources)


def _blank_results(cell: str, reverse: bool, operands: Sequence[Any]) -> list[torch.Tensor]:
    projected, state, _ = _parts(cell, operands)
    shapes = [(projected.shape[0], *state[0].shape), *(part.shape for part in state)]
    return list(map(projected.new_empty, shapes))


def _blank_gradients(cell: str, reverse: bool, operands: Sequence[Any], _: Any) -> list[Any]:
    return [operand.new_empty(operand.shape) for operand in operands]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    *ctx.settings, operands = inputs
    ctx.save_for_backward(*operands)


def _backward(ctx: Any, gradients: Sequence[Any]) -> Any:
    return None, None, torch.ops.zyxc.sweep_backward(*ctx.settings, ctx.saved_tensors, gradients)


torch.library.register_fake("zyxc::sweep", _blank_results)
torch.library.register_fake("zyxc::sweep_backward", _blank_gradients)
torch.library.register_autograd("zyxc::sweep", _backward, setup_context=_save)
