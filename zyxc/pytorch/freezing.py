"""The `freezing` option: work on weights alone is kept until PyTorch says that they changed."""

import functools
from collections.abc import Callable

import torch
from torch import fx
from torch._guards import TracingContext
from torch.optim.optimizer import register_optimizer_step_post_hook

from zyxc.graph.dtypes import Array
from zyxc.pytorch.nodes import FROZEN
from zyxc.tensor.handle import from_array
from zyxc.tensor.tensor import Tensor


def mark_weights(graph: fx.Graph) -> None:
    """Mark the parameters and buffers among the inputs of the graph that is being compiled."""
    inputs = graph.find_nodes(op="placeholder")
    for at in TracingContext.get().fw_metadata.static_input_indices:
        inputs[at].meta[FROZEN] = True


class _Steps:
    """Counts the steps of every optimizer, since a fused one leaves version counters alone."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._note)

    def _note(self, *details: object) -> None:
        self.count += 1


_steps = functools.cache(_Steps)


class Weight:
    """A tensor that a plan holds, in step with one of PyTorch's."""

    def __init__(self, held: Tensor, array_of: Callable[[torch.Tensor], Array]) -> None:
        self._held, self._array_of = held, array_of
        self._stamp: tuple[int, ...] = ()

    def follow(self, weight: torch.Tensor) -> None:
        # No other tensor can come to have this address, since the held one keeps it in use.
        stamp = weight.data_ptr(), 0 if weight.is_inference() else weight._version, _steps().count
        if stamp != self._stamp:
            self._held.assign(from_array(self._array_of(weight)))
            self._stamp = stamp
