"""Compiling for NVIDIA's GPUs, with NVRTC or Triton."""

import functools
import re
from typing import Any

from cuda import pathfinder
from cuda.bindings import nvrtc

from zyxc.backends.cuda.dialect import WARP, shared_bytes_of
from zyxc.backends.executable import Code
from zyxc.backends.gpu import triton
from zyxc.backends.gpu.rtc import Image, RuntimeCompiler
from zyxc.errors import BackendError

# A value that is computed twice must have the same bits, so only the written multiply-adds fuse.
_GENERATED_OPTIONS = ("--fmad=false", "--disable-warnings", "--ptxas-options=--verbose")
_SPILL = re.compile(r"\b[1-9]\d* bytes spill")


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    try:
        major, minor = Compiler.call("Version")
    except RuntimeError as error:  # This is how the bindings say that the library is missing.
        raise BackendError(
            f'NVRTC could not be loaded ({error}); run `pip install ".[cuda]"` in zyxc\'s folder'
        ) from None
    return major, minor


def architectures() -> list[int]:
    """The compute capabilities that NVRTC knows, 80 for 8.0."""
    (known,) = Compiler.call("GetSupportedArchs")
    return sorted(known)


class Compiler(RuntimeCompiler):
    name, bindings = "NVRTC", nvrtc

    def __init__(self, architecture: int) -> None:
        """A GPU that NVRTC does not know gets PTX, which its driver goes on to compile."""
        super().__init__((nvrtc_version(), architecture))
        self._architecture = architecture
        known = max(each for each in architectures() if each <= architecture)
        self._result, kind = ("CUBIN", "sm") if known == architecture else ("PTX", "compute")
        self._target = f"--gpu-architecture={kind}_{known}"

    def _options(self, code: Code) -> list[str]:
        common = ["--no-cache", self._target]  # For a cache of its own, it would start the driver.
        if code.support is not None:
            return [*common, *_GENERATED_OPTIONS]
        return [*common, *(f"--include-path={folder}" for folder in _headers())]

    def _destroy(self, program: Any) -> None:
        nvrtc.nvrtcDestroyProgram(program)

    def compiled(self, code: Code) -> tuple[Image, str]:
        if code.language:
            target = "cuda", self._architecture, WARP
            return triton.compiled(code, target, shared_bytes_of(self._architecture))
        image, log = self._run(code, self._result)
        if code.support is not None and _SPILL.search(log):
            # ptxas may spill by choice, to fit one more group on a unit. Told from the start that
            # one is enough, it would take far more registers for every kernel.
            return self._run(code, self._result, "--ptxas-options=--minnctapersm=1")
        return image, log


@functools.cache
def _headers() -> list[str]:
    """The folders of `cuda_fp16.h`, `mma.h`, `cooperative_groups.h` and all that they include."""
    folders = map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl"))
    return list(dict.fromkeys(filter(None, folders)))
