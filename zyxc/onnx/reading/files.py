"""Reading a model's file, and the tensors that lie in it or beside it."""

import math
from pathlib import Path, PureWindowsPath

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from zyxc.errors import FormatError
from zyxc.graph.dtypes import Array
from zyxc.onnx.values import DTYPES

# Integers of which a byte holds several, and their bits. They are read as I8, even if unsigned,
# since U8 means packed bytes to GatherBlockQuantized.
PACKED: dict[int, int] = {TensorProto.INT4: 4, TensorProto.UINT4: 4}

_LFS_POINTER = b"version https://git-lfs"


def read_model(path: Path) -> ModelProto:
    contents = path.read_bytes()
    if contents.startswith(_LFS_POINTER):
        raise FormatError("it is only a pointer to the model; fetch that with `git lfs pull`")
    try:
        return ModelProto.FromString(contents)
    except DecodeError:
        raise FormatError("it is cut short, damaged or no ONNX file; get it again") from None


def read_tensor(tensor: TensorProto, model: Path | None) -> Array:
    """The values of a tensor of a supported type. `model` is the file that names it."""
    if min(tensor.dims, default=0) < 0:
        raise FormatError(f"tensor {tensor.name!r} has the shape {tuple(tensor.dims)}")
    try:
        external = _external(tensor, model) if tensor.data_location == tensor.EXTERNAL else None
        if tensor.data_type in PACKED:
            return _unpacked(tensor, external)
        if external is None:
            return numpy_helper.to_array(tensor)
        return external.view(DTYPES[tensor.data_type].numpy).reshape(tensor.dims)
    except (ValueError, OverflowError) as error:
        raise FormatError(f"tensor {tensor.name!r} is damaged: {error}") from None


def read_sparse_tensor(sparse: SparseTensorProto, model: Path | None) -> Array:
    values, indices = read_tensor(sparse.values, model), read_tensor(sparse.indices, model)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim != 1:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), dense.shape))
        dense.flat[indices] = values
    except (ValueError, IndexError, TypeError) as error:
        raise FormatError(f"sparse tensor {sparse.values.name!r} is damaged: {error}") from None
    return dense


def _unpacked(tensor: TensorProto, external: Array | None) -> Array:
    if external is not None:
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(external))
    return numpy_helper.to_array(tensor).astype(np.int8)


def _external(tensor: TensorProto, model: Path | None) -> Array:
    """The tensor's bytes."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    if model is None:
        raise FormatError(
            f"tensor {tensor.name!r} lies in another file; load the model by its path"
        )
    path = _beside(model, entries.get("location", ""))
    code = tensor.data_type
    bits = PACKED[code] if code in PACKED else 8 * DTYPES[code].itemsize
    offset, length = int(entries.get("offset") or 0), (math.prod(tensor.dims) * bits + 7) // 8
    if offset < 0 or int(entries.get("length") or length) != length:
        raise ValueError(f"its shape needs {length} bytes, but the model gives it {entries}")
    if (size := path.stat().st_size) < offset + length:
        raise ValueError(
            f"it ends at byte {offset + length} of {entries['location']}, which has only {size}; "
            "get that file again"
        )
    return np.fromfile(path, np.uint8, length, offset=offset)


def _beside(model: Path, location: str) -> Path:
    """The file at `location`, unless it would let a model read what does not belong to it."""
    named = PureWindowsPath(location)  # It takes either slash for a separator.
    outside = FormatError(
        f"external data {location!r} lies outside the model's folder; "
        "copy it there, and name it by a relative path"
    )
    if named.anchor or ".." in named.parts:
        raise outside
    linked = model.parent.joinpath(*named.parts)
    if not linked.is_file():
        raise FormatError(f"external data {location!r} is missing; put it beside the model")
    path = linked.resolve()
    if not (path.is_relative_to(model.parent.resolve()) or _is_cached_with(model, path)):
        raise outside
    return path


def _is_cached_with(model: Path, path: Path) -> bool:
    """In a download cache, a model and its data are both links into one folder of blobs.

    Hugging Face's may link on from CACHE/REPOSITORY/blobs/FILE to CACHE/blobs/PREFIX/FILE.
    """
    if not model.is_symlink():
        return False
    blobs = (model.parent / model.readlink()).parent.resolve()
    is_shared = blobs.name == "blobs" and path.parent.parent == blobs.parent.parent / "blobs"
    return is_shared or path.parent in (blobs, model.resolve().parent)
