"""A weight file held open, whose tensors keep the values that they had when it was loaded."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zyxc.errors import FormatError
from zyxc.graph import build
from zyxc.graph.dtypes import Array
from zyxc.graph.encoded import Encoded
from zyxc.graph.host.memory import copied
from zyxc.graph.limits import require_valid_type
from zyxc.graph.node import Node
from zyxc.io.formats import Stored, Unreadable, contents_of

_BLOCK_BYTES = 1 << 18


class Source:
    """Its contents outlive the file's being deleted or replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._opened = os.fstat(self._file.fileno())
        with self.blamed("it"):
            self.contents = contents_of(path, self._file)
            for stored in self.contents.tensors.values():
                require_valid_type(stored.shape, stored.dtype)
        # Libraries open the file by its name, which must have led them to the same one.
        if not os.path.samestat(self._opened, path.stat()):
            raise FormatError(f"{path} was replaced while it was being opened; load it again")

    def tensors(self) -> dict[str, FileTensor]:
        return {name: FileTensor(self, name, each) for name, each in self.contents.tensors.items()}

    def checksum(self, span: range) -> int:
        running = 0
        for start in span[::_BLOCK_BYTES]:
            block = os.pread(self._file.fileno(), min(_BLOCK_BYTES, span.stop - start), start)
            running = zlib.crc32(block, running)
        return running

    def looks_unchanged(self) -> bool:
        now, then = os.fstat(self._file.fileno()), self._opened
        return (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)

    @contextlib.contextmanager
    def blamed(self, part: str) -> Iterator[None]:
        """Name the file in whatever its format's library raises, which has no common base."""
        try:
            yield
        except (ImportError, MemoryError):
            raise
        except FormatError as error:
            raise type(error)(f"cannot load {self.path}: {error}") from None
        except Exception as error:
            raise FormatError(
                f"cannot load {self.path}: {part} is truncated or damaged ({error}); "
                "save or download the file again"
            ) from error


class FileTensor(NamedTuple):
    source: Source
    name: str
    stored: Stored

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored.shape) * self.stored.dtype.itemsize

    def node(self, at_once: bool) -> Node:
        """A leaf with its value. Unless `at_once`, the file is read when that is first needed."""
        shape, dtype, _, span, blocks = self.stored
        read = None
        if at_once:
            with contextlib.suppress(Unreadable):  # That is an error only if the tensor is used.
                read = self._parts(None).copy
        if is_deferred := read is None:
            # A write through a memory map, or `cp -p`, need not change the file's date.
            read = functools.partial(self._parts, self.source.checksum(span))
        if blocks:
            return build.data(Encoded(shape, dtype, blocks.formula, blocks.types(shape), read))
        if is_deferred:
            return build.deferred_data(lambda: read()[0], shape, dtype)
        return build.data(read()[0])

    def _parts(self, checksum: int | None) -> list[Array]:
        source, name, (shape, dtype, read, span, blocks) = self
        # Touching a map of a file that has shrunk would kill the process, so look first.
        if source.looks_unchanged():
            with source.blamed(f"tensor {name!r}"):
                data = read()
                parts = (
                    blocks.parts_of(data, shape) if blocks else [copied(data.reshape(shape), dtype)]
                )
            _forget_pages(data)
            is_same = checksum is None or checksum == source.checksum(span)
            if is_same and source.looks_unchanged():
                return parts
        raise FormatError(
            f"{source.path} was written to after load_weights, before {name!r} was read from "
            "it; load it again. save_weights replaces a file without disturbing its readers"
        )


def _forget_pages(view: Any) -> None:
    """Those of a mapped file would count as this process's memory, beside their copy."""
    while view is not None and not isinstance(view, mmap.mmap):
        view = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)
    if view is not None:
        view.madvise(mmap.MADV_DONTNEED)
