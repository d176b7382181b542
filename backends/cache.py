"""The disk cache of binaries and plans. A corrupt file or an unreadable folder is a miss."""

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
from zyxc.files import replacing, report_unusable_cache
from zyxc.locks import fork_safe_lock

FOLDERS = ("binaries", "plans")
_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096  # what a small file takes on disk
# A file's mtime is its last use. One used this recently may be about to load, so it is not evicted.
_IN_USE_SECONDS = 120.0
# A file that grows by a byte for each block that any process writes. Once those blocks reach a
# fraction of the limit, the cache is measured and the file is reset.
_COUNTER = ".written"
_MEASURE_FRACTION = 1 / 16
_KEPT_FRACTION = 0.8  # of the limit, so that evictions are rare

_writable: dict[Path, Path] = {}
_switching = fork_safe_lock()  # Kernels are compiled and stored on several threads.


class Cache:
    """One folder of the cache. A file ends in a digest of the rest, which loaders ignore."""

    def __init__(self, root: Path, name: str, limit: int | None = None) -> None:
        """`limit` is in bytes, for all of `FOLDERS` together."""
        self._root = root
        self._name = name
        self._limit = limit

    def find(self, key: str) -> tuple[Path, bytes] | None:
        """The file stored under `key` and its contents, if its checksum is right."""
        for root in dict.fromkeys([_writable.get(self._root, self._root), self._root]):
            path = root / self._name / key
            try:
                checksummed, status = path.read_bytes(), path.stat()
                if not (_is_private(status) and _is_private(path.parent.stat())):
                    _warn_not_private(path.parent)
                    continue
            except OSError:
                continue
            contents = checksummed[:-_CHECKSUM_BYTES]
            if checksummed[-_CHECKSUM_BYTES:] == hashlib.sha256(contents).digest():
                if time.time() - status.st_mtime > _IN_USE_SECONDS / 2:
                    with contextlib.suppress(OSError):
                        os.utime(path)
                return path, contents
        return None

    def read(self, key: str) -> bytes | None:
        found = self.find(key)
        return found[1] if found else None

    def write(self, key: str, contents: bytes) -> None:
        checksummed = contents + hashlib.sha256(contents).digest()
        try:
            if (root := writable_root(self._root)) == self._root:
                try:
                    return self._write(root, key, checksummed)
                except OSError as error:
                    root = _fall_back(root, error)
            self._write(root, key, checksummed)
        except OSError as error:
            raise BackendError(
                f"cannot write to the cache in {self._root}, nor to a temporary folder: "
                f"{error.strerror}; free some space, or set ZYXC_CACHE and TMPDIR to other folders"
            ) from None

    def _write(self, root: Path, key: str, checksummed: bytes) -> None:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (root / self._name).mkdir(mode=0o700, exist_ok=True)
        with replacing(root / self._name / key) as temporary:
            temporary.touch(mode=0o600)
            temporary.write_bytes(checksummed)
        if self._limit is not None:
            opener = functools.partial(os.open, mode=0o600)
            with open(root / _COUNTER, "ab", opener=opener) as counter:
                counter.write(b"." * _blocks(len(checksummed)))
                if counter.tell() * _BLOCK_BYTES > _MEASURE_FRACTION * self._limit:
                    counter.truncate(0)
                    evict(eviction_victims(root, self._limit))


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


def eviction_victims(root: Path, limit: int) -> list[Entry]:
    """The entries to evict to get well within `limit` bytes. None if it is not exceeded."""
    found = entries(root)
    total, victims = sum(entry.nbytes for entry in found), []
    for entry in found if total > limit else ():
        if total > _KEPT_FRACTION * limit and time.time() - entry.used > _IN_USE_SECONDS:
            victims.append(entry)
            total -= entry.nbytes
    return victims


def evict(victims: list[Entry]) -> None:
    for entry in victims:
        entry.path.unlink(missing_ok=True)


def writable_root(root: Path) -> Path:
    """`root`, or for this process a temporary folder in its place if it cannot be written."""
    if root not in _writable:
        try:
            _claim(root)
            _writable.setdefault(root, root)
        except OSError as error:
            _fall_back(root, error)
    return _writable[root]


def _fall_back(root: Path, error: OSError) -> Path:
    """`root` is still read, but all writes go to the temporary folder that this returns."""
    with _switching:
        if _writable.get(root, root) == root:
            _writable[root] = _temporary_folder()
    report_unusable_cache(root, error.strerror or str(error))
    return _writable[root]


def share_writable_root(root: Path, writable: Path) -> None:
    """In a worker process, use the folder that `writable_root(root)` gave its parent."""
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
def _warn_not_private(folder: Path) -> None:
    warnings.warn(
        f"another user could have changed files in {folder}, so they are made again; to share "
        "tuning, use `zyxc db export` and `zyxc db merge`",
        ZyxcWarning,
        stacklevel=3,
    )


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES)
