"""Compiling C to shared libraries and loading them, through the cache."""

import hashlib
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from zyxc.backends.c import loader
from zyxc.backends.c.support import PRELUDE
from zyxc.backends.c.toolchain import Toolchain
from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code, join_sources
from zyxc.errors import BackendError
from zyxc.settings import Settings

_HERE = Path(__file__).parent
# Starting the compiler takes about as long as compiling this much source.
_WORTH_A_PROCESS = 6000
# Kernels arrive vectorized and unrolled, and these passes would only take time.
_GENERATED_FLAGS = ("-fno-tree-vectorize", "-fno-strict-aliasing", "-Wno-psabi", "-w")
# So they run as fast at this level, which takes GCC half the time. At -O2, GCC 12's tree-pre may
# also move a cast of gathered lanes above the loads that it reads.
_GCC_FLAGS = (
    *("-O1", "-finline-functions", "-fexpensive-optimizations", "-fpeephole2"),
    *("-fno-tree-dominator-opts", "-fno-tree-pta", "-fno-tree-dse", "-fno-dse"),
    *("-fno-tree-bit-ccp", "-fno-tree-slsr", "-fno-thread-jumps"),
)
# Without it, the accumulators of dot products are spilled. With it, other kernels lose about 5%.
_GCC_DOT_FLAGS = ("-fno-tree-coalesce-vars",)

_libraries = weakref.WeakValueDictionary[str, loader.Library]()  # those now loaded, by name
# Code that is not generated may have threads or other state, so it stays loaded.
_pinned: set[loader.Library] = set()


class Loaded(NamedTuple):
    address: int
    library: loader.Library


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
        is_gcc = not toolchain.defines("__clang__")
        self._flags = _GENERATED_FLAGS + (_GCC_FLAGS if is_gcc else ())
        self._dot_flags = self._flags + (_GCC_DOT_FLAGS if is_gcc else ())
        recipe = repr((toolchain, self._prelude, self._flags, self._dot_flags))
        self.salt = hashlib.sha256(recipe.encode()).hexdigest()
        self._verified: dict[str, Path] = {}
        self._holders = weakref.WeakValueDictionary[str, loader.Library]()  # by a code's digest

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
        batches = [[code] for code in missing if code.support is None]
        generated = [code for code in missing if code.support is not None]
        for flags in dict.fromkeys(map(self.flags_for, generated)):
            batches += self._balanced([x for x in generated if self.flags_for(x) == flags])
        with ThreadPoolExecutor(self._jobs) as pool:
            list(pool.map(self._build, batches))

    def flags_for(self, code: Code) -> tuple[str, ...]:
        if code.support is None:
            return ("-pthread",)
        return self._dot_flags if "zx_dot_" in code.source else self._flags

    def _balanced(self, codes: Sequence[Code]) -> list[list[Code]]:
        size = sum(len(code.source) for code in codes)
        count = min(len(codes), self._jobs, 1 + size // _WORTH_A_PROCESS)
        batches: list[list[Code]] = [[] for _ in range(count)]
        for code in sorted(codes, key=lambda each: -len(each.source)):
            min(batches, key=lambda batch: sum(len(each.source) for each in batch)).append(code)
        return batches

    def functions(self, codes: Sequence[Code]) -> list[Loaded]:
        """Where the compiled functions are in this process."""
        holders = {code: self._holders.get(code.digest) for code in codes}
        self.compile(code for code in codes if not holders[code])
        found = []
        for code in codes:
            library = self._holders[code.digest] = holders[code] or self._loaded(code)
            found.append(Loaded(library.address(_symbol_of(code)), library))
            if code.support is None:
                _pinned.add(library)
        return found

    def _loaded(self, code: Code, attempts: int = 2) -> loader.Library:
        name = self._library(code)
        if library := _libraries.get(name):
            return library
        if found := self._cache.find(name):
            return _libraries.setdefault(name, loader.load(*found))
        if not attempts:
            raise BackendError("binaries keep leaving the cache; set ZYXC_CACHE to another folder")
        self._verified.pop(name, None)  # It was damaged after it was first looked at.
        self.compile([code])
        return self._loaded(code, attempts - 1)

    def _key(self, code: Code) -> str:
        content = repr((self.salt, code.source, code.support, code.library))
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    def _library(self, code: Code) -> str:
        """The name of the library with `code`, or "" if the cache has none."""
        name = code.library or (self._cache.read(self._key(code)) or b"").decode()
        if name and not (name in self._verified and self._verified[name].exists()):
            self._verified.pop(name, None)
            if found := self._cache.find(name):
                self._verified[name] = found[0]
        return name if name in self._verified else ""

    def _build(self, batch: Sequence[Code]) -> None:
        source = batch[0].source
        if batch[0].support is not None:
            source = f"{self._prelude}\n{join_sources({_symbol_of(x): x for x in batch})}"
        with tempfile.TemporaryDirectory(prefix="zyxc-") as folder:
            library = Path(folder) / "library.so"
            self._toolchain.build(source, library, *self.flags_for(batch[0]))
            name = self.adopt(library.read_bytes())
        for code in batch:
            self._cache.write(self._key(code), name.encode())


def _symbol_of(code: Code) -> str:
    return code.symbol if code.support is None else f"kernel_{code.digest}"
