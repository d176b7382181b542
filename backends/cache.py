"""Files that can always be made again. Damage is a miss, and so is a folder that cannot be read."""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from pathlib import Path

from zyxc.errors import BackendError, ZyxcWarning
from zyxc.files import replacing

_SEAL_BYTES = 32


class Cache:
    """One folder of the cache. A file ends in a digest of the rest, which loaders ignore."""

    def __init__(self, root: Path, name: str) -> None:
        self._root = root
        self._name = name

    def find(self, key: str) -> tuple[Path, bytes] | None:
        """The file stored under `key` and its contents, if it is whole."""
        for root in (self._root, *_stand_ins.get(self._root, ())):
            path = root / self._name / key
            try:
                sealed = path.read_bytes()
            except OSError:
                continue
            contents = sealed[:-_SEAL_BYTES]
            if sealed[-_SEAL_BYTES:] == hashlib.sha256(contents).digest():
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
            temporary.write_bytes(sealed)


_stand_ins: dict[Path, list[Path]] = {}


@functools.cache
def writable_root(root: Path) -> Path:
    """`root`, or for this process a temporary folder in its place if it cannot be written."""
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        warnings.warn(
            f"cannot write to the cache in {root} ({error.strerror}), so new kernels and plans "
            "last only for this process; set ZYXC_CACHE to a folder that can be written",
            ZyxcWarning,
            stacklevel=2,
        )
        stand_in, owner = Path(tempfile.mkdtemp(prefix="zyxc-")), os.getpid()
        atexit.register(
            lambda: os.getpid() == owner and shutil.rmtree(stand_in, ignore_errors=True)
        )
        _stand_ins[root] = [stand_in]
        return stand_in
    return root
