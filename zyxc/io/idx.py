"""IDX, the array format of MNIST and the data sets modelled on it."""

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from zyxc.errors import FormatError
from zyxc.files import MOST_INFLATION
from zyxc.graph.dtypes import Array

_ELEMENT_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 20
_FILE_NAME = re.compile(
    r"(?P<prefix>(?:[^.].*[-_.])?)(?P<split>train|test|t10k)(?:ing)?[-_.](?P<role>image|label)s?"
    r"(?:[-_.]idx\d?)?(?:[-_.](?:ubyte|byte|short|int|float|double))?(?:\.idx)?(?:\.gz)?",
    re.IGNORECASE,
)


def read(path: Path) -> Array:
    """The array in an IDX file. Gzip is recognized by content, whatever the file is called."""
    with path.open("rb") as file:
        if not file.peek(2).startswith(_GZIP_MAGIC):
            return _parse(file, path)
        try:
            return _parse(gzip.GzipFile(fileobj=file), path)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"{path} is damaged gzip ({error}); download it again") from None


def read_split(folder: Path, split: str) -> tuple[Array, Array] | None:
    """The images and labels of the "train" or "test" split in `folder`, or None if it has none."""
    images_path, labels_path = _find(folder, split, "image"), _find(folder, split, "label")
    if images_path is None and labels_path is None:
        return None
    if images_path is None or labels_path is None:
        missing = "images" if images_path is None else "labels"
        raise FormatError(f"{images_path or labels_path} has no {missing} file beside it; add that")
    images, labels = read(images_path), read(labels_path)
    if images.ndim < 2:
        raise FormatError(f"{images_path} has shape {images.shape}; images need two or more axes")
    if labels.shape not in [(len(images),), (len(images), 1)] or labels.dtype.kind == "f":
        raise FormatError(
            f"{labels_path} holds {labels.dtype} of shape {labels.shape}; "
            f"the {len(images)} images of {images_path.name} need one integer each"
        )
    return images, labels.ravel()


def _find(folder: Path, split: str, role: str) -> Path | None:
    # Archives often unpack into folders of their own; the shallowest match wins.
    for pattern in ("*", "*/*", "*/*/*"):
        found: dict[tuple[Path, str], Path] = {}
        for path in sorted(folder.glob(pattern)):
            name = _FILE_NAME.fullmatch(path.name)
            if not name or name["role"].lower() != role or not path.is_file():
                continue
            if name["split"].lower().replace("t10k", "test") == split:
                # A file and its gzipped copy are one data set.
                found.setdefault((path.parent, name["prefix"].lower()), path)
        if len(found) > 1:
            names = ", ".join(str(path.relative_to(folder)) for path in found.values())
            raise FormatError(f"{folder} holds several data sets ({names}); give each a folder")
        if found:
            return found.popitem()[1]
    return None


def _parse(stream: io.BufferedIOBase, path: Path) -> Array:
    magic = _take(stream, 4, path, "header")
    if any(magic[:2]) or magic[2] not in _ELEMENT_TYPES:
        raise FormatError(
            f"{path} is not an IDX file: it starts with {magic.hex(' ')}, "
            "not with two zero bytes and an element type"
        )
    dtype, rank = np.dtype(_ELEMENT_TYPES[magic[2]]), magic[3]
    shape = struct.unpack(f">{rank}I", _take(stream, 4 * rank, path, "header"))
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > MOST_INFLATION * path.stat().st_size:
        raise FormatError(
            f"{path} is truncated or damaged: it claims the shape {shape}; download it again"
        )
    body = _take(stream, nbytes, path, f"array of shape {shape}")
    # Reading to the end also makes gzip compare its checksum.
    if stream.read(1):
        raise FormatError(f"{path} goes on after its array of shape {shape}; download it again")
    try:
        array = np.frombuffer(body, dtype).reshape(shape)
    except ValueError:
        raise FormatError(f"{path} claims the shape {shape}; download it again") from None
    return array.astype(dtype.newbyteorder("="), copy=False)


def _take(stream: io.BufferedIOBase, count: int, path: Path, part: str) -> bytearray:
    """Read in chunks, so that memory follows what the file holds and not what it claims."""
    taken = bytearray()
    while len(taken) < count:
        chunk = stream.read(min(count - len(taken), _CHUNK_BYTES))
        if not chunk:
            raise FormatError(
                f"{path} is truncated: its {part} needs {count:,} bytes and has {len(taken):,}; "
                "download it again"
            )
        taken += chunk
    return taken
