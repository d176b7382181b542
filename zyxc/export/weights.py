"""The weights file of an exported model. templates/runtime.c reads and writes it too."""

import itertools
import struct
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from zyxc.backends.executable import aligned
from zyxc.graph.dtypes import Array

MAGIC, VERSION = b"ZYXCWGHT", 1
# The magic, the version, the CRC-32 and size of all that follows, and the digest of the program.
_HEADER = struct.Struct("<8sIIQ32s8x")


def offsets(sizes: Iterable[int]) -> list[int]:
    """Where each tensor starts after the header, and where the last one's padding ends."""
    return [0, *itertools.accumulate(map(aligned, sizes))]


def write(path: Path, digest: str, arrays: Sequence[Array]) -> None:
    pieces = []
    for array in arrays:
        pieces.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        pieces.append(memoryview(bytes(aligned(array.nbytes) - array.nbytes)))
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    size = sum(piece.nbytes for piece in pieces)
    with path.open("wb") as file:
        file.write(_HEADER.pack(MAGIC, VERSION, checksum, size, bytes.fromhex(digest)))
        file.writelines(pieces)
