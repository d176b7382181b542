"""Writing files so that a reader never sees half of one."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MOST_INFLATION = 1032  # Gzip and zip pack no tighter, so a file that claims more is damaged.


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
        with replacing(target) as temporary:
            temporary.touch()
            mode = (target if target.exists() else temporary).stat().st_mode
            yield temporary
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            temporary.chmod(mode)
    except OSError as error:
        if error.errno is None:  # NumPy reports a full disk in words alone.
            raise OSError(f"cannot write {path}: {error}") from None
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
