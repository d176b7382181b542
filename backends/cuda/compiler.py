"""Compiling with NVRTC, through the cache. It needs neither a GPU nor a driver."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from cuda import pathfinder
from cuda.bindings import nvrtc

from zyxc import settings
from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code
from zyxc.backends.gpu.driver import adopted_binary
from zyxc.backends.protocol import CompileError
from zyxc.errors import BackendError

# A value that is computed twice must have the same bits, so only the written multiply-adds fuse.
_GENERATED_OPTIONS = ("--fmad=false", "--disable-warnings", "--ptxas-options=--verbose")
_SPILL = re.compile(r"\b[1-9]\d* bytes spill")


class Image(NamedTuple):
    """What the driver loads as a module: a cubin, or PTX that ends in a zero byte."""

    symbol: str  # of the entry point, as C++ spells it
    contents: bytes


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    try:
        major, minor = _call(nvrtc.nvrtcVersion)
    except RuntimeError as error:  # This is how the bindings say that the library is missing.
        raise BackendError(
            f'NVRTC could not be loaded ({error}); run `pip install ".[cuda]"` in zyxc\'s folder'
        ) from None
    return major, minor


def architectures() -> list[int]:
    """The compute capabilities that NVRTC knows, 80 for 8.0."""
    (known,) = _call(nvrtc.nvrtcGetSupportedArchs)
    return sorted(known)


class Compiler:
    def __init__(self, architecture: int) -> None:
        """A GPU that NVRTC does not know gets PTX, which its driver goes on to compile."""
        self._version = nvrtc_version()
        known = max(each for each in architectures() if each <= architecture)
        self._is_native = known == architecture
        self._target = f"--gpu-architecture={'sm' if self._is_native else 'compute'}_{known}"

    def images(self, codes: Sequence[Code], cache: Cache) -> list[Image]:
        found = {code: self._stored(code, cache) for code in codes}
        missing = [code for code, image in found.items() if image is None]
        with ThreadPoolExecutor(settings.current().threads) as pool:
            built = zip(missing, pool.map(self.compiled, missing), strict=True)
            for code, (image, _) in built:
                cache.write(self._key(code), image.symbol.encode() + b"\0" + image.contents)
                found[code] = image
        return list(filter(None, map(found.get, codes)))

    def _key(self, code: Code) -> str:
        recipe = repr((code.digest, self._version, self._options(code)))
        return f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.cubin"

    def _stored(self, code: Code, cache: Cache) -> Image | None:
        if code.library is not None:
            binary = adopted_binary(code, cache)
            return Image(code.symbol, binary.removeprefix("\N{BYTE ORDER MARK}".encode()) + b"\0")
        symbol, _, contents = (cache.read(self._key(code)) or b"").partition(b"\0")
        return Image(symbol.decode(), contents) if contents else None

    def _options(self, code: Code) -> list[str]:
        if code.support is not None:
            return [self._target, *_GENERATED_OPTIONS]
        headers = _headers()
        return [self._target, f"--include-path={headers}"] if headers else [self._target]

    def compiled(self, code: Code) -> tuple[Image, str]:
        """Past the cache, with what the compiler had to say."""
        image, said = self._run(code)
        if code.support is not None and _SPILL.search(said):
            # ptxas may spill by choice, to fit one more group on a unit. Told from the start that
            # one is enough, it would take far more registers for every kernel.
            return self._run(code, "--ptxas-options=--minnctapersm=1")
        return image, said

    def _run(self, code: Code, *more_options: str) -> tuple[Image, str]:
        source, symbol = "\n".join([*(code.support or ()), code.source]), code.symbol.encode()
        # For a cache of its own, NVRTC would start the driver.
        options = [each.encode() for each in ("--no-cache", *self._options(code), *more_options)]
        (program,) = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
        try:
            _call(nvrtc.nvrtcAddNameExpression, program, symbol)
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = _fetched(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            said = log.rstrip(b"\0").decode(errors="replace").strip()
            if status == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
                raise CompileError(f"NVRTC could not compile {code.symbol}:\n{said}")
            if status:
                raise BackendError(f"NVRTC failed with {status.name}: {said}")
            (lowered,) = _call(nvrtc.nvrtcGetLoweredName, program, symbol)
            if self._is_native:
                contents = _fetched(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
            else:
                contents = _fetched(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program)
            return Image(lowered.decode(), contents), said
        finally:
            nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _headers() -> str | None:
    """The folder of `cuda_fp16.h` and the like, for a user's source."""
    folder: str | None = pathfinder.find_nvidia_header_directory("cudart")
    return folder


def _fetched(size_of: Any, fetch: Any, program: Any) -> bytes:
    (size,) = _call(size_of, program)
    buffer = bytearray(size)
    _call(fetch, program, buffer)
    return bytes(buffer)


def _call(function: Any, *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status:
        raise BackendError(f"{function.__name__} failed with {status.name}")
    return list(results)
