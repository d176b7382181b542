"""Reading users' text files, and writing files so that a reader never sees half of one."""

import fcntl
import io
import json
import os
import shutil
import socket
import tempfile
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from zyxc.errors import FormatError, ZyxcWarning

MOST_INFLATION = 1032  # Gzip and zip pack no tighter, so a file that claims more is damaged.

_WORK_PREFIX = ".zyxc-saving-"
_ABANDONED_SECONDS = 3600.0

_reported_caches: set[Path] = set()


def decode_text(contents: bytes, path: str | Path) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with any line end read as a newline."""
    try:
        return io.TextIOWrapper(io.BytesIO(contents), json.detect_encoding(contents)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FormatError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text; save it as UTF-8"
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes `path`'s place if the block succeeds."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def saving(path: Path) -> Iterator[Path]:
    """`replacing` for a user's file. It reaches the disk, keeps its mode, and links stay links."""
    try:
        if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
            with tempfile.TemporaryDirectory(prefix="zyxc-") as folder:
                yield (temporary := Path(folder) / path.name)
                path.write_bytes(temporary.read_bytes())
            return
        target = Path(os.path.realpath(path))
        with _work_folder(target.parent) as work:
            (temporary := work / f"new{target.suffix}").touch()
            mode = (target if target.exists() else temporary).stat().st_mode
            yield temporary
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            temporary.chmod(mode)
            temporary.replace(target)
    except OSError as error:
        if error.errno is None:  # NumPy reports a full disk in words alone.
            raise OSError(f"cannot write {path}: {error}") from None
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def _work_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder for one save. Those that killed processes left in `parent` go first.

    It is a folder because libraries put temporary files of their own beside the one they write.
    """
    for other in parent.glob(f"{_WORK_PREFIX}*"):
        with suppress(OSError):  # It is locked, another user's, or gone.
            if _is_abandoned(other):
                shutil.rmtree(other)
    folder = Path(tempfile.mkdtemp(prefix=_WORK_PREFIX, dir=parent))
    try:
        with (folder / "lock").open("wb") as lock:
            with suppress(OSError):  # Not every file system has locks.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (folder / "lock").rename(_held_lock(folder))
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _held_lock(folder: Path) -> Path:
    """Named after the host, since on some shared file systems no other host sees a lock."""
    return folder / f"lock-{socket.gethostname()}"


def _is_abandoned(folder: Path) -> bool:
    """Raises OSError if its lock is held. Where there is none to ask, only its age can tell."""
    with suppress(FileNotFoundError), _held_lock(folder).open("rb+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    written = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
    return time.time() - written > _ABANDONED_SECONDS


def report_unusable_cache(folder: Path, cause: str) -> None:
    """Warn, once for each folder, whichever of its parts fails first."""
    if folder not in _reported_caches:
        _reported_caches.add(folder)
        warnings.warn(
            f"cannot use the cache in {folder} ({cause}), so new kernels, plans and tuning records "
            "may last only for this process; set ZYXC_CACHE to a folder that can be written, on a "
            "local disk with free space",
            ZyxcWarning,
            stacklevel=3,
        )
