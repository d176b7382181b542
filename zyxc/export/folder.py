"""Putting an exported model's files into a folder: all or none, and over nothing unasked."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zyxc.backends.c.toolchain import installed
from zyxc.backends.protocol import CompileError
from zyxc.errors import ZyxcError

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_ENDINGS = r"(\.h|\.c|\.weights|-main\.c|-kernels\.c|-custom-\d+\.c)"


class Destination:
    """The files of the model `name` in a folder. Making one checks that they may be written."""

    def __init__(self, folder: Path, name: str, *, replaces: bool) -> None:
        if not _IDENTIFIER.fullmatch(name):
            raise ZyxcError(
                f"the name {name!r} starts every C function, so it must be a letter and then up "
                "to 63 letters, digits and underscores, all ASCII"
            )
        self.folder, self.name = Path(os.path.realpath(folder)), name
        self._replaces = replaces
        nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise ZyxcError(f"{nearest} is no folder to write in; name another with -o")
        self._require_room()

    def present(self) -> list[Path]:
        """What the folder already holds under the names that such a model has."""
        own = re.compile(self.name + _ENDINGS)
        return sorted(path for path in self.folder.glob("*") if own.fullmatch(path.name))

    def _require_room(self) -> None:
        present = self.present()
        if folder := next((path for path in present if path.is_dir()), None):
            raise ZyxcError(f"{folder} is a folder; move it, or choose another --name")
        if present and not self._replaces:
            raise ZyxcError(
                f"{self.folder} already holds {', '.join(path.name for path in present)}; "
                "--force replaces them, or choose another folder or --name"
            )

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder, whose files take the place of the model's if the block succeeds."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".zyxc-", dir=self.folder) as stage:
            yield Path(stage)
            self._require_room()  # The target may have written there while it ran.
            fresh = {self.folder / path.name: path for path in Path(stage).iterdir()}
            for stale in set(self.present()) - fresh.keys():
                stale.unlink()
            for final, path in fresh.items():
                path.replace(final)


def try_building(folder: Path, cc: str | None) -> None:
    """Build the folder's C as its user will, or raise CompileError with what the compiler said."""
    compiler = shlex.split(cc) if cc else installed()[0]
    with tempfile.TemporaryDirectory(prefix="zyxc-") as scratch:
        files = sorted(map(str, folder.glob("*.c")))
        command = [*compiler, *files, "-o", f"{scratch}/model", "-lm", "-pthread"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = result.stderr.replace(f"{folder}{os.sep}", "").splitlines()
        telling = [line for line in lines if re.search("error|undefined|multiple|duplicate", line)]
        raise CompileError("; ".join(telling[:3] or lines[-3:]))
