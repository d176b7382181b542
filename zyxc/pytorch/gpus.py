"""PyTorch's CUDA tensors, which plans read and write where they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from zyxc.backends.devices import shared_gpu
from zyxc.backends.gpu.memory import DeviceArray
from zyxc.errors import BackendError
from zyxc.graph.node import Shape, TensorType
from zyxc.pytorch.sharing import DTYPES
from zyxc.tensor.dlpack import to_capsule

if TYPE_CHECKING:
    from zyxc.backends.cuda.interop import SharedGpu

_ALIGNMENT = 16  # that kernels assume of their arguments


def gpu_of(value: Any) -> SharedGpu | None:
    is_on_gpu = isinstance(value, torch.Tensor) and value.is_cuda
    return shared_gpu(value.device.index) if is_on_gpu else None


def gpus_of(values: Iterable[Any]) -> list[SharedGpu]:
    return list(dict.fromkeys(filter(None, map(gpu_of, values))))


def device_obstacle(tensor: torch.Tensor) -> str | None:
    """Why no plan can take a tensor on that device."""
    try:
        return None if gpu_of(tensor) or tensor.is_cpu else f"on {tensor.device.type}"
    except BackendError as error:
        return f"on cuda: {str(error).partition('not available: ')[2] or error}"


def _stream_of(gpu: SharedGpu) -> int:
    return int(torch.cuda.current_stream(gpu.ordinal).cuda_stream)


@contextmanager
def in_stream_order(gpus: Sequence[SharedGpu]) -> Iterator[None]:
    """What the block queues runs as if it were on PyTorch's current streams."""
    streams = list(map(_stream_of, gpus))
    for gpu, stream in zip(gpus, streams, strict=True):
        gpu.order(stream, gpu.stream)
    try:
        yield
    finally:
        for gpu, stream in zip(gpus, streams, strict=True):
            gpu.order(gpu.stream, stream)


def readable(tensor: torch.Tensor, span: int) -> torch.Tensor:
    """It, or else a copy of the `span` elements under it. Hold that until the replay is queued."""
    is_plain = not (tensor.data_ptr() % _ALIGNMENT or tensor.is_neg() or tensor._is_zerotensor())
    return tensor if is_plain else tensor.as_strided((span,), (1,)).clone()


def borrowed(gpu: SharedGpu, tensor: torch.Tensor, shape: Shape) -> DeviceArray:
    return gpu.borrowed(tensor.data_ptr(), TensorType(shape, DTYPES[tensor.dtype]))


def lent(gpu: SharedGpu, array: DeviceArray) -> torch.Tensor:
    return torch.from_dlpack(to_capsule(gpu.lent(array, _stream_of(gpu)), gpu.ordinal))
