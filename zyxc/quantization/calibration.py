"""Running a model on sample data, to learn which tensors are weights and what they multiply."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zyxc.errors import DTypeError, SettingError
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.editing import REARRANGING, strip_views
from zyxc.graph.ops import Op
from zyxc.quantization.calls import recorded
from zyxc.quantization.uses import Use, use_in
from zyxc.quantization.weight import Range, Weight
from zyxc.tensor import eager
from zyxc.tensor.handle import value_of
from zyxc.tensor.tracing.recording import Cell


@dataclass
class Findings:
    """About one tensor that the model reads."""

    tensor: Cell
    # For its products and for its lookups, the axes along which a scale may vary in them all.
    channels: dict[Op, set[int]] = field(default_factory=dict)
    inputs: Range | None = None  # of its products

    def weight(self, name: str) -> Weight | None:
        """The tensor in bytes, if it is a weight."""
        if not self.channels:
            return None
        array = value_of(self.tensor).astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise SettingError(
                f"quantize: the weight {name!r} holds infinity or NaN; mend it, or name it in skip"
            )
        # A lookup works with any scales, so products decide.
        axes = self.channels[Op.CONTRACT if Op.CONTRACT in self.channels else Op.GATHER]
        return Weight.of(array, axes, self.inputs, self.tensor._node.device)


def calibrated(
    function: Callable[..., Any], calibration: Any, skipped: Container[int]
) -> list[Findings]:
    """For each float tensor that `function` reads, in that order. Its assigns are undone.

    The tensors whose ids are `skipped` count as no weights.
    """
    found: dict[int, Findings] = {}
    number = 0
    for number, (args, kwargs) in enumerate(_batches(calibration), 1):
        call = recorded(function, args, kwargs)
        call.recording.roll_back()
        held = {
            node: found.setdefault(id(cell), Findings(cell))
            for node, cell in call.held.items()
            if node.dtype.is_float
        }
        matrices = {n for n in held if len(n.shape) > 1 and id(call.held[n]) not in skipped}
        uses = [use for node in call.computed if (use := use_in(node, matrices))]
        for use in uses:
            channels, axes = held[use.weight].channels, use.channel_axes()
            channels[use.node.op] = channels.get(use.node.op, axes) & axes
        products = [use for use in uses if use.is_product]
        for use, (low, high) in zip(products, _ranges(products, number), strict=True):
            was = held[use.weight].inputs or Range()
            held[use.weight].inputs = Range(min(was.low, low), max(was.high, high))
    if not number:
        raise SettingError("quantize got no calibration data; give it a few batches of real inputs")
    return list(found.values())


def _batches(calibration: Any) -> Iterator[tuple[Sequence[Any], Mapping[str, Any]]]:
    if hasattr(calibration, "__array__") or isinstance(calibration, Mapping):
        calibration = [calibration]
    if not isinstance(calibration, Iterable) or isinstance(calibration, str | bytes):
        raise DTypeError(
            f"quantize takes batches of inputs as calibration data, got "
            f"{type(calibration).__name__}; give a list of tensors, or of tuples or dicts of them"
        )
    for batch in calibration:
        if isinstance(batch, Mapping):
            yield (), batch
        else:
            yield batch if isinstance(batch, list | tuple) else (batch,), {}


def _ranges(products: Sequence[Use], batch: int) -> list[list[float]]:
    """The least and the greatest of what each weight is multiplied by."""
    extremes = []
    for use in products:
        source, _ = strip_views(use.node.inputs[1 - use.side], REARRANGING)
        source, axes = build.cast(source, DType.F32), range(len(source.shape))
        extremes += [build.reduce(source, combine, axes) for combine in (Op.MIN, Op.MAX)]
    values = np.array(eager.arrays_of(extremes)).reshape(-1, 2)
    if not np.isfinite(values).all():
        raise SettingError(
            f"quantize: on calibration batch {batch}, a layer's input holds infinity or NaN, which "
            "no scale can cover; leave that batch out, or mend the model"
        )
    return list(values.tolist())
