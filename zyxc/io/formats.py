"""Finding the tensors in a file of each format, without reading their data."""

import functools
import json
import math
import mmap
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal, NamedTuple, NoReturn

import numpy as np
import safetensors
from numpy.lib import format as npy

from zyxc.errors import DTypeError, FormatError
from zyxc.files import MOST_INFLATION
from zyxc.graph.dtypes import Array, DType, as_dtype
from zyxc.graph.node import Shape
from zyxc.io.blocks import GGUF_FORMATS, BlockFormat, own_format
from zyxc.serialization import Count, loads

VERSION_KEY, VERSION = "zyxc_format", 2
QUANTIZED_KEY = "zyxc_quantized"  # Without it, a file is of version 1.
# Hugging Face's loaders refuse metadata that does not say whose layouts the tensors have.
FORMAT_KEY, FORMAT = "format", "pt"

_BY_NAME = {dtype.name.upper(): dtype for dtype in DType}  # as safetensors and GGUF spell them
# As safetensors and ml_dtypes spell them. F32 holds each of their values.
_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_Quantized = dict[
    str, tuple[Literal[4, 8], Literal["F16", "BF16", "F32", "F64"], tuple[Count, ...]]
]
_LONGEST_GGUF_LIST = 1 << 23  # many times any vocabulary
_PICKLED = (
    "it is a pickle, as torch.save writes, and reading one can run any code; "
    "save the tensors with safetensors.torch.save_file instead"
)


class Unreadable(FormatError):
    """One tensor is of a kind that zyxc does not read. The rest of its file may be sound."""


class Stored(NamedTuple):
    """A tensor in a file. `read` may give any strides and byte order, and a narrower float."""

    shape: Shape
    dtype: DType
    read: Callable[[], Array]
    span: range = range(0)  # its bytes in the file, unless `read` verifies a checksum itself
    blocks: BlockFormat | None = None  # With one, `read` gives the bytes of its blocks.


class Split(NamedTuple):
    """Where a file stands among those of one model."""

    number: int = 0
    total: int = 1


class Contents(NamedTuple):
    tensors: dict[str, Stored]
    metadata: Mapping[str, object] = {}
    split: Split = Split()


def contents_of(path: Path, file: BinaryIO) -> Contents:
    """A file's first bytes tell its format, whatever it is called."""
    start = file.read(32)
    if start.startswith(npy.MAGIC_PREFIX):
        return Contents({path.stem: _npy(_Mapped.of(file))})
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return Contents(_npz(_Mapped.of(file)))
    if start.startswith(b"GGUF"):
        return _gguf(path)
    if start[8:].lstrip().startswith(b"{"):
        return _safetensors(path, _Mapped.of(file))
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


def _safetensors(path: Path, mapped: Any) -> Contents:
    """The library checks the header, but gives NumPy neither offsets nor 8-bit floats."""
    file: Any = safetensors.safe_open(path, "numpy")
    metadata = file.metadata() or {}
    if (version := metadata.get(VERSION_KEY, "1")) not in ("1", str(VERSION)):
        raise FormatError(
            f"it has format version {version}, and this zyxc reads up to {VERSION}; upgrade zyxc"
        )
    data_start = 8 + int.from_bytes(mapped[:8], "little")
    header = json.loads(mapped[8:data_start])
    quantized = loads(metadata.get(QUANTIZED_KEY, "{}"), _Quantized)

    def read(name: str, kind: str, span: range) -> Array:
        if kind in _FLOAT8:
            import ml_dtypes

            element = np.dtype(getattr(ml_dtypes, _FLOAT8[kind]))
        elif kind in _BY_NAME:
            element = _BY_NAME[kind].numpy
        else:
            raise _unsupported(f"tensor {name!r}", kind)
        return np.frombuffer(mapped, element, len(span) // element.itemsize, span.start)

    def stored(name: str) -> Stored:
        kind, shape = header[name]["dtype"], tuple(header[name]["shape"])
        span = range(*(data_start + offset for offset in header[name]["data_offsets"]))
        plain = Stored(
            shape, _BY_NAME.get(kind, DType.F32), functools.partial(read, name, kind, span), span
        )
        return _quantized(name, plain, *quantized[name]) if name in quantized else plain

    return Contents({name: stored(name) for name in sorted(file.keys())}, metadata)


def _quantized(name: str, plain: Stored, bits: int, dtype: str, shape: Shape) -> Stored:
    blocks = own_format(bits, plain.shape[-1])
    is_sound = plain.dtype is DType.U8 and blocks.weights > 0
    if not is_sound or math.prod(plain.shape[:-1]) * blocks.weights != math.prod(shape):
        raise FormatError(f"the blocks of {name!r} do not fit its shape {shape}; save it again")
    return plain._replace(shape=shape, dtype=DType[dtype], blocks=blocks)


def _npy(mapped: Any) -> Stored:
    shape, order, found = _npy_header(mapped)
    dtype = _npy_dtype("the array", shape, found, len(mapped) - mapped.tell())
    array = np.frombuffer(mapped, found, math.prod(shape), start := mapped.tell())
    span = range(start, start + array.nbytes)
    return Stored(shape, dtype, lambda: array.reshape(shape, order=order), span)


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
            shape, _, found = _npy_header(stream)
            size = unpacked_size(member) - stream.tell()
        try:
            dtype = _npy_dtype(f"array {name!r}", shape, found, size)
            index[name] = Stored(shape, dtype, functools.partial(read, member))
        except Unreadable as error:
            index[name] = Stored(shape, DType.F32, functools.partial(_refuse, str(error)))
    return index


def _refuse(reason: str) -> NoReturn:
    raise Unreadable(reason)


def _npy_header(stream: IO[bytes]) -> tuple[Shape, Any, np.dtype[Any]]:
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, found = read_header(stream)
    return shape, "F" if is_fortran else "C", found


def _npy_dtype(name: str, shape: Shape, found: np.dtype[Any], size: int) -> DType:
    """Of an array whose elements are stored in `size` bytes."""
    if found.hasobject:
        raise Unreadable(f"{name} holds pickled objects, which are never read; save numbers")
    try:
        needed = math.prod(shape) * as_dtype(found).itemsize
    except DTypeError:
        raise _unsupported(name, found) from None
    if not 0 <= needed <= size:
        raise FormatError(
            f"{name} is truncated: shape {shape} takes {needed} bytes, and "
            f"{size} are there; save or download the file again"
        )
    return as_dtype(found)


def _gguf(path: Path) -> Contents:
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
            raise Unreadable(
                f"{tensor.name!r} is quantized in the other byte order; "
                "convert the file with gguf-convert-endian"
            )
        if kind.name in GGUF_FORMATS:
            return data
        try:
            return gguf.dequantize(data, kind)
        except NotImplementedError:
            raise _unsupported(f"tensor {tensor.name!r}", kind.name) from None

    tensors = {
        tensor.name: Stored(
            tuple(reversed(tensor.shape.tolist())),  # GGUF lists the fastest axis first
            _BY_NAME.get(tensor.tensor_type.name, DType.F32),
            functools.partial(read, tensor),
            range(int(tensor.data_offset), int(tensor.data_offset + tensor.n_bytes)),
            GGUF_FORMATS.get(tensor.tensor_type.name),
        )
        for tensor in reader.tensors
    }
    fields = map(reader.get_field, ("split.no", "split.count"))
    return Contents(tensors, split=Split(*(int(f.parts[-1][0]) if f else 0 for f in fields)))


def _unsupported(name: str, dtype: object) -> Unreadable:
    return Unreadable(
        f"{name} has the type {dtype}, which zyxc does not read; "
        "save it as booleans, integers or floats of 16 to 64 bits"
    )
