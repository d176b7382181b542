"""Files that can always be made again. Damage is a miss, and so is a folder that cannot be read."""

import atexit
import contextlib
import errno
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from zyxc.errors import BackendError, ZyxcWarning
from zyxc.files import replacing

FOLDERS = ("binaries", "plans")
_SEAL_BYTES = 32
_BLOCK_BYTES = 4096  # what a small file takes on disk
# A file's time says when it was last used. One used within this long may be about to be loaded.
_IN_USE_SECONDS = 120.0
# It grows by a byte for each block that any process writes, until the folders are next measured.
_TALLY = ".written"
_TALLY_SHARE = 1 / 16
_SHARE_KEPT = 0.8  # of the limit, so that evictions are rare

_writable: dict[Path, Path] = {}


class Cache:
    """One folder of the cache. A file ends in a digest of the rest, which loaders ignore."""

    def __init__(self, root: Path, name: str, limit: int | None = None) -> None:
        """`limit` is in bytes, for all of `FOLDERS` together."""
        self._root = root
        self._name = name
        self._limit = limit

    def find(self, key: str) -> tuple[Path, bytes] | None:
        """The file stored under `key` and its contents, if it is whole."""
        for root in dict.fromkeys([_writable.get(self._root, self._root), self._root]):
            path = root / self._name / key
            try:
                sealed, status = path.read_bytes(), path.stat()
                if not (_is_private(status) and _is_private(path.parent.stat())):
                    _warn_of_others(path.parent)
                    continue
            except OSError:
                continue
            contents = sealed[:-_SEAL_BYTES]
            if sealed[-_SEAL_BYTES:] == hashlib.sha256(contents).digest():
                if time.time() - status.st_mtime > _IN_USE_SECONDS / 2:
                    with contextlib.suppress(OSError):
                        os.utime(path)
                return path, contents
        return None

    def read(self, key: str) -> bytes | None:
        found = self.find(key)
        return found[1] if found else None

    def write(self, key: str, contents: bytes) -> None:
        sealed = contents + hashlib.sha256(contents).digest()
        try:
            self._write(writable_root(self._root), key, sealed)
        except OSError as error:
            raise BackendError(
                f"cannot write to the cache in {self._root}: {error.strerror}; "
                "free some space or set ZYXC_CACHE to another folder"
            ) from None

    def _write(self, root: Path, key: str, sealed: bytes) -> None:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (root / self._name).mkdir(mode=0o700, exist_ok=True)
        with replacing(root / self._name / key) as temporary:
            temporary.touch(mode=0o600)
            temporary.write_bytes(sealed)
        if self._limit is not None:
            with open(root / _TALLY, "ab", opener=functools.partial(os.open, mode=0o600)) as tally:
                tally.write(b"." * _blocks(len(sealed)))
                if tally.tell() * _BLOCK_BYTES > _TALLY_SHARE * self._limit:
                    tally.truncate(0)
                    evict(surplus(root, self._limit))


class Entry(NamedTuple):
    used: float
    nbytes: int
    path: Path


def entries(root: Path) -> list[Entry]:
    """The binaries and plans, the least recently used first."""
    found = []
    for name in FOLDERS:
        with contextlib.suppress(OSError):
            for path in (root / name).iterdir():
                with contextlib.suppress(OSError):
                    if stat.S_ISREG((status := path.lstat()).st_mode):
                        nbytes = _blocks(status.st_size) * _BLOCK_BYTES
                        found.append(Entry(status.st_mtime, nbytes, path))
    return sorted(found)


def surplus(root: Path, limit: int) -> list[Entry]:
    """What has to go for the cache to be well within `limit` bytes. Nothing, if it is not over."""
    found = entries(root)
    total, leaving = sum(entry.nbytes for entry in found), []
    for entry in found if total > limit else ():
        if total > _SHARE_KEPT * limit and time.time() - entry.used > _IN_USE_SECONDS:
            leaving.append(entry)
            total -= entry.nbytes
    return leaving


def evict(leaving: list[Entry]) -> None:
    for entry in leaving:
        entry.path.unlink(missing_ok=True)


def writable_root(root: Path) -> Path:
    """`root`, or for this process a temporary folder in its place if it cannot be written."""
    if root not in _writable:
        try:
            _claim(root)
            _writable.setdefault(root, root)
        except OSError as error:
            _writable.setdefault(root, _temporary_folder())
            warnings.warn(
                f"cannot write to the cache in {root} ({error.strerror}), so new kernels and plans "
                "last only for this process; set ZYXC_CACHE to a folder that can be written",
                ZyxcWarning,
                stacklevel=2,
            )
    return _writable[root]


def share_writable_root(root: Path, writable: Path) -> None:
    """Take over what `writable_root(root)` gave in the process that this one works for."""
    _writable[root] = writable


def _claim(root: Path) -> None:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=root) as probe:
        if not _is_private(os.fstat(probe.fileno())):  # Nothing written there would be read again.
            raise PermissionError(errno.EPERM, "its file system cannot keep files private")
    for folder in filter(Path.is_dir, (root / name for name in FOLDERS)):
        if not _is_private(status := folder.stat()):
            if status.st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, f"{folder.name} belongs to another user")
            folder.chmod(0o700)
        tempfile.TemporaryFile(dir=folder).close()


def _temporary_folder() -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="zyxc-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child leaves it to the parent.
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _is_private(status: os.stat_result) -> bool:
    """Whoever can write a binary or a plan can run code as this user."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _warn_of_others(folder: Path) -> None:
    warnings.warn(
        f"another user could have changed files in {folder}, so they are made again; to share "
        "tuning, use `zyxc db export` and `zyxc db merge`",
        ZyxcWarning,
        stacklevel=3,
    )


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES)
