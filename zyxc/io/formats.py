"""Finding the tensors in a file of each format, without reading their data."""

import functools
import math
import mmap
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal, NamedTuple

import numpy as np
import safetensors
from numpy.lib import format as npy

from zyxc.errors import DTypeError, FormatError
from zyxc.files import MOST_INFLATION
from zyxc.graph.dtypes import Array, DType, as_dtype
from zyxc.graph.node import Shape

VERSION_KEY, VERSION = "zyxc_format", 1

_BY_NAME = {dtype.name.upper(): dtype for dtype in DType}  # as safetensors and GGUF spell them
_LONGEST_GGUF_LIST = 1 << 23  # many times any vocabulary
_PICKLED = (
    "it is a pickle, as torch.save writes, and reading one can run any code; "
    "save the tensors with safetensors.torch.save_file instead"
)


class Stored(NamedTuple):
    """A tensor in a file. `read` may give any strides and byte order."""

    shape: Shape
    dtype: DType
    read: Callable[[], Array]


def index_of(path: Path, file: BinaryIO) -> dict[str, Stored]:
    """The file's tensors by name. Its first bytes tell the format, whatever it is called."""
    start = file.read(32)
    if start.startswith(npy.MAGIC_PREFIX):
        return {path.stem: _npy(_Mapped.of(file))}
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _npz(_Mapped.of(file))
    if start.startswith(b"GGUF"):
        return _gguf(path)
    if start[8:].lstrip().startswith(b"{"):
        return _safetensors(path)
    if start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        raise FormatError(_PICKLED)
    if start.startswith(b"version https://git-lfs"):
        raise FormatError("it is a Git LFS pointer, not the weights; run `git lfs pull`")
    if len(start) <= 8:
        raise FormatError(f"it is truncated to {len(start)} bytes; save or download it again")
    raise FormatError(f"it starts with {start[:12]!r}, so it is no safetensors, .npy, .npz or GGUF")


class _Mapped(mmap.mmap):
    """A file whose position, unlike a descriptor's, a forked process does not share."""

    @classmethod
    def of(cls, file: BinaryIO) -> Any:
        return cls(file.fileno(), 0, access=mmap.ACCESS_READ)

    def seekable(self) -> Literal[True]:
        return True


def _safetensors(path: Path) -> dict[str, Stored]:
    file: Any = safetensors.safe_open(path, "numpy")
    version = (file.metadata() or {}).get(VERSION_KEY, str(VERSION))
    if version != str(VERSION):
        raise FormatError(
            f"it has format version {version}, and this zyxc reads {VERSION}; upgrade zyxc"
        )

    def read(name: str, dtype: DType) -> Array:
        element = dtype.numpy  # Only after this does NumPy know BF16 by name.
        return np.asarray(file.get_tensor(name), element)

    index = {}
    for name in sorted(file.keys()):
        part = file.get_slice(name)
        if part.get_dtype() not in _BY_NAME:
            raise _unsupported(f"tensor {name!r}", part.get_dtype())
        dtype = _BY_NAME[part.get_dtype()]
        index[name] = Stored(tuple(part.get_shape()), dtype, functools.partial(read, name, dtype))
    return index


def _npy(mapped: Any) -> Stored:
    shape, order, found = _npy_header("the array", mapped, len(mapped))
    array = np.frombuffer(mapped, found, math.prod(shape), mapped.tell())
    return Stored(shape, as_dtype(found), lambda: array.reshape(shape, order=order))


def _npz(mapped: Any) -> dict[str, Stored]:
    archive = zipfile.ZipFile(mapped)

    def read(member: zipfile.ZipInfo) -> Array:
        with archive.open(member) as stream:
            return npy.read_array(stream, allow_pickle=False)

    def unpacked_size(member: zipfile.ZipInfo) -> int:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return member.file_size
        return min(member.file_size, MOST_INFLATION * len(mapped))

    if any(name.endswith(".pkl") for name in archive.namelist()):
        raise FormatError(_PICKLED)
    index = {}
    for member in archive.infolist():
        if member.is_dir() or member.filename.startswith("__MACOSX/"):
            continue
        name = member.filename.removesuffix(".npy")
        with archive.open(member) as stream:
            shape, _, found = _npy_header(f"array {name!r}", stream, unpacked_size(member))
        index[name] = Stored(shape, as_dtype(found), functools.partial(read, member))
    return index


def _npy_header(name: str, stream: IO[bytes], size: int) -> tuple[Shape, Any, np.dtype[Any]]:
    """The shape, order and dtype of an array that is stored in `size` bytes."""
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, found = read_header(stream)
    if found.hasobject:
        raise FormatError(f"{name} holds pickled objects, which are never read; save numbers")
    try:
        needed = math.prod(shape) * as_dtype(found).itemsize
    except DTypeError:
        raise _unsupported(name, found) from None
    if not 0 <= needed <= size - stream.tell():
        raise FormatError(
            f"{name} is truncated: shape {shape} takes {needed} bytes, and "
            f"{size - stream.tell()} are there; save or download the file again"
        )
    return shape, "F" if is_fortran else "C", found


def _gguf(path: Path) -> dict[str, Stored]:
    try:
        import gguf
    except ImportError:
        raise FormatError(
            'GGUF needs the gguf package; run `pip install ".[gguf]"` in zyxc\'s folder'
        ) from None

    class Reader(gguf.GGUFReader):
        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            """The library walks a list to the length that it claims, past the file's end too."""
            if raw_type == gguf.GGUFValueType.ARRAY:
                length = int(self._get(orig_offs + 4, np.uint64)[0])
                if length > min(_LONGEST_GGUF_LIST, len(self.data) - orig_offs):
                    raise ValueError(f"its metadata claims a list of {length:,} items")
            return super()._get_field_parts(orig_offs, raw_type)

    reader = Reader(path)

    def read(tensor: Any) -> Array:
        kind, data = tensor.tensor_type, np.asarray(tensor.data)
        if kind.name == "BF16":
            bits = data.view(np.dtype(np.uint16).newbyteorder(reader.byte_order))
            return bits.astype(np.uint16).view(DType.BF16.numpy)
        if kind.name in _BY_NAME:
            return data
        if reader.byte_order == "S":
            raise FormatError(
                f"{tensor.name!r} is quantized in the other byte order; "
                "convert the file with gguf-convert-endian"
            )
        try:
            return gguf.dequantize(data, kind)
        except NotImplementedError:
            raise _unsupported(f"tensor {tensor.name!r}", kind.name) from None

    return {
        tensor.name: Stored(
            tuple(reversed(tensor.shape.tolist())),  # GGUF lists the fastest axis first
            _BY_NAME.get(tensor.tensor_type.name, DType.F32),
            functools.partial(read, tensor),
        )
        for tensor in reader.tensors
    }


def _unsupported(name: str, dtype: object) -> FormatError:
    return FormatError(
        f"{name} has the type {dtype}, which zyxc does not read; "
        "save it as booleans, integers or floats of 16 to 64 bits"
    )
