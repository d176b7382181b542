"""Weights of a few bits, with a scale for each block.

They stay packed. Unpacking them is a part of the graph, so a plan may fuse it into the product.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from zyxc.graph.dtypes import DType
from zyxc.onnx.contrib.signatures import contrib
from zyxc.onnx.ops.axes import like, normalized
from zyxc.onnx.ops.indexing import gather
from zyxc.onnx.ops.quantization import dequantize
from zyxc.onnx.reading.refusals import refuse
from zyxc.onnx.table import Foreseen
from zyxc.onnx.values import Value
from zyxc.tensor.tensor import Tensor

# What each code of bitsandbytes' two formats stands for.
_FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).reshape(-1) / 12
_NF4 = np.array([
    -1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
])  # fmt: skip


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The fields of each byte along the last axis, lowest first."""
    if bits == 8:
        return packed
    shifts = Tensor.arange(8 // bits, dtype=DType.U8) * bits
    fields = (packed[..., None] >> shifts) & ((1 << bits) - 1)
    return fields.flatten(-2)


@contrib("MatMulNBits")
def matmul_by_blocks(
    x: Tensor,
    packed: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    g_idx: None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`accuracy_level` permits rounding `x`, and does not require it."""
    blocks = -(-K // block_size)
    steps = _unpacked(packed.reshape(N, blocks, block_size * bits // 8), bits).to(scale.dtype)
    if zero is not None and not zero.dtype.is_float:
        zero = _unpacked(zero.reshape(N, -(-blocks * bits // 8)), bits)[:, :blocks]
    middle = 2 ** (bits - 1) if zero is None else zero.reshape(N, blocks, 1).to(scale.dtype)
    weight = ((steps - middle) * scale.reshape(N, blocks, 1)).reshape(N, blocks * block_size)
    return x.linear(weight[:, :K], bias)


@contrib("MatMulBnb4")
def matmul_by_codes(
    x: Tensor,
    packed: Tensor,
    scale: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: Literal[1] = 1,
) -> Tensor:
    """Blocks run on from row to row, and the first code of a byte is its higher half."""
    codes = _unpacked(packed.reshape(-1, 1), 4).flip(-1).flatten()
    blocks = codes.pad((0, -codes.numel() % block_size)).reshape(-1, block_size)
    weight = like(_NF4 if quant_type else _FP4, scale)[blocks] * scale.reshape(-1, 1)
    return x.linear(weight.flatten()[: N * K].reshape(N, K))


def _packed_across(attributes: Mapping[str, Any], inputs: Sequence[Foreseen]) -> str | None:
    table, axis = inputs[0], attributes.get("quantize_axis", 1)
    if table is None or table.shape is None or table.dtype not in (DType.U8, np.uint8):
        return None
    last = len(table.shape) - 1
    is_usual = axis in (-1, last) and attributes.get("gather_axis", 0) not in (-1, last)
    return None if is_usual else "bytes that are not in blocks along their last axis alone"


@contrib("GatherBlockQuantized", objection=_packed_across)
def gather_blocks(
    table: Tensor,
    indices: Value,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """A table of U8 is packed as for MatMulNBits. One of 4-bit integers has been read as I8."""
    refuse(_packed_across({"gather_axis": gather_axis, "quantize_axis": quantize_axis}, [table]))
    axis, blocked = normalized([gather_axis, quantize_axis], table.ndim)
    if axis == blocked:
        whole = dequantize(table, scale, zero, axis=axis, block_size=block_size)
        return gather(whole, indices, axis=axis)
    blocked = blocked if blocked < axis else blocked - table.ndim  # The indices add axes.
    rows, scale = gather(table, indices, axis=axis), gather(scale, indices, axis=axis)
    zero = None if zero is None else gather(zero, indices, axis=axis)
    if table.dtype is DType.U8:
        rows, middle = _unpacked(rows, bits), Tensor.full((), 2 ** (bits - 1), DType.U8)
        zero = middle if zero is None else _unpacked(zero, bits)[..., : scale.shape[-1]]
    return dequantize(rows, scale, zero, axis=blocked, block_size=block_size)
