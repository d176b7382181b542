"""Turning code into loaded functions, through the cache."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from zyxc.backends.c import loader
from zyxc.backends.c.support import PRELUDE
from zyxc.backends.c.toolchain import Toolchain
from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code
from zyxc.backends.joining import joined
from zyxc.errors import BackendError
from zyxc.settings import Settings

_HERE = Path(__file__).parent
# Starting the compiler takes about as long as compiling this much source.
_WORTH_A_PROCESS = 6000
# Kernels arrive vectorized and unrolled, and these passes would only take time.
_GENERATED_FLAGS = ("-fno-tree-vectorize", "-fno-strict-aliasing", "-Wno-psabi", "-w")
# In GCC 12 this pass may move a cast of gathered lanes above the loads that it reads.
_GCC_FLAGS = ("-fno-tree-pre",)

_libraries: dict[str, loader.Library] = {}  # those that this process has loaded, by name


def prelude(lanes: int) -> str:
    """What comes first in any file of generated code."""
    headers = ((_HERE / name).read_text() for name in ("vector.h", "functions.h", "narrow.h"))
    return "\n".join([f"#define ZX_LANES {lanes}", *headers, PRELUDE])


class Binaries:
    """Libraries are stored by content. A small file for each function names its library."""

    def __init__(self, toolchain: Toolchain, lanes: int, settings: Settings) -> None:
        self._toolchain = toolchain
        self._jobs = settings.threads
        self._cache = Cache(settings.cache, "binaries", settings.cache_limit)
        self._prelude = prelude(lanes)
        self._flags = _GENERATED_FLAGS + (() if toolchain.defines("__clang__") else _GCC_FLAGS)
        recipe = repr((toolchain, self._prelude, self._flags))
        self._salt = hashlib.sha256(recipe.encode()).hexdigest()
        self._whole: dict[str, Path] = {}
        self._addresses: dict[str, int] = {}

    def adopt(self, binary: bytes) -> str:
        name = f"{hashlib.sha256(binary).hexdigest()[:32]}.so"
        if not self._cache.find(name):
            self._cache.write(name, binary)
        return name

    def compile(self, codes: Iterable[Code]) -> None:
        distinct = {self._key(code): code for code in codes}
        missing = [code for code in distinct.values() if not self._library(code)]
        if not missing:
            return
        if gone := next((code for code in missing if code.library), None):
            raise BackendError(f"the binary with {gone.symbol} left the cache; register it again")
        generated = sorted(
            (c for c in missing if c.support is not None), key=lambda c: -len(c.source)
        )
        size = sum(len(code.source) for code in generated)
        count = min(len(generated), self._jobs, 1 + size // _WORTH_A_PROCESS)
        batches: list[list[Code]] = [[] for _ in range(count)]
        for code in generated:
            min(batches, key=lambda batch: sum(len(each.source) for each in batch)).append(code)
        batches += [[code] for code in missing if code.support is None]
        with ThreadPoolExecutor(self._jobs) as pool:
            list(pool.map(self._build, batches))

    def addresses(self, codes: Sequence[Code]) -> list[int]:
        """Where the compiled functions are in this process."""
        unloaded = [code for code in codes if code.digest not in self._addresses]
        self.compile(unloaded)
        for code in unloaded:
            self._addresses[code.digest] = loader.address(self._loaded(code), _symbol_of(code))
        return [self._addresses[code.digest] for code in codes]

    def _loaded(self, code: Code, attempts: int = 2) -> loader.Library:
        name = self._library(code)
        if name in _libraries:
            return _libraries[name]
        if found := self._cache.find(name):
            return _libraries.setdefault(name, loader.load(*found))
        if not attempts:
            raise BackendError("binaries keep leaving the cache; set ZYXC_CACHE to another folder")
        self._whole.pop(name, None)  # It was damaged after it was first looked at.
        self.compile([code])
        return self._loaded(code, attempts - 1)

    def _key(self, code: Code) -> str:
        content = repr((self._salt, code.source, code.support, code.library))
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    def _library(self, code: Code) -> str:
        """The name of the library with `code`, or "" if the cache has none."""
        name = code.library or (self._cache.read(self._key(code)) or b"").decode()
        if name and not (name in self._whole and self._whole[name].exists()):
            self._whole.pop(name, None)
            if found := self._cache.find(name):
                self._whole[name] = found[0]
        return name if name in self._whole else ""

    def _build(self, batch: Sequence[Code]) -> None:
        flags: tuple[str, ...]
        if batch[0].support is None:
            source, flags = batch[0].source, ("-pthread",)
        else:
            functions = joined({_symbol_of(code): code for code in batch})
            source, flags = f"{self._prelude}\n{functions}", self._flags
        with tempfile.TemporaryDirectory(prefix="zyxc-") as folder:
            library = Path(folder) / "library.so"
            self._toolchain.build(source, library, *flags)
            name = self.adopt(library.read_bytes())
        for code in batch:
            self._cache.write(self._key(code), name.encode())


def _symbol_of(code: Code) -> str:
    return code.symbol if code.support is None else f"kernel_{code.digest}"
