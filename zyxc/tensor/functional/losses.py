"""Losses that compare a prediction with a target element by element."""

from zyxc.graph.node import Node
from zyxc.tensor.functional.operands import require_choice
from zyxc.tensor.functional.pieces import average, total

REDUCTIONS = ("mean", "sum", "none")


def reduced(name: str, losses: Node, reduction: str) -> Node:
    require_choice(name, "reduction", reduction, REDUCTIONS)
    if reduction == "none":
        return losses
    return (average if reduction == "mean" else total)(losses, range(len(losses.shape)))
