"""Compiling Triton source ahead of time. It needs neither a GPU nor PyTorch."""

import functools
import importlib
import importlib.metadata
import re
from typing import Any

from zyxc.backends.executable import Code
from zyxc.backends.gpu.driver import Addition, executed
from zyxc.backends.gpu.rtc import Image
from zyxc.backends.protocol import GeneratorFailed
from zyxc.kernel.gpu.target import GpuTarget
from zyxc.kernel.triton.generator import TritonGenerator
from zyxc.kernel.triton.templates import TritonTarget

_TESTED = ("3.6", "3.7")  # The calling convention of its kernels changes between releases.
# A value that is computed twice must have the same bits, and subnormals are kept.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
_SPILL = re.compile(r"\.vgpr_spill_count: +[1-9]")
_ALIGNMENT = 16  # of every argument
_Target = tuple[str, int | str, int]  # its name for the backend, the architecture, a warp's size


@functools.cache
def version() -> str | None:
    """Found without importing it, which takes a second."""
    try:
        installed = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None
    return installed if installed.startswith(tuple(f"{each}." for each in _TESTED)) else None


def additions(gpu: GpuTarget, shared_bytes: int) -> list[Addition]:
    """Its generator, if it is installed and has matrix units to use."""
    if not (gpu.matrix and (installed := version())):
        return []
    target = TritonTarget(gpu, shared_bytes, installed, gpu.matrix)
    make = functools.partial(TritonGenerator, target=target)
    return [Addition(TritonGenerator.name, installed, make)]


def definitions(code: Code, jit: Any, libdevice: Any) -> dict[str, Any]:
    return executed(
        code, tl=importlib.import_module("triton.language"), jit=jit, libdevice=libdevice
    )


def compiled(code: Code, target: _Target, shared_bytes: int) -> tuple[Image, str]:
    """The image, and its assembly."""
    try:
        triton = importlib.import_module("triton")
        libdevice = importlib.import_module("triton.language.extra.libdevice")
        found = definitions(code, triton.jit, libdevice)
        signature = found["SIGNATURE"]
        aligned = {(at,): [["tt.divisibility", _ALIGNMENT]] for at in range(len(signature))}
        source = triton.compiler.ASTSource(found[code.symbol], signature, attrs=aligned)
        build = functools.partial(
            triton.compile, source, triton.backends.compiler.GPUTarget(*target)
        )
        kernel = build(options := found["OPTIONS"] | _OPTIONS)
        if kernel.metadata.shared > shared_bytes or _SPILL.search(kernel.asm.get("amdgcn", "")):
            # For AMD it also keeps the loads of a prologue there, and more of them in registers.
            kernel = build(options | {"num_stages": 1})
    except MemoryError:
        raise
    except Exception as error:
        raise _failure(f"{error}") from None
    needed, scratch = kernel.metadata.shared, getattr(kernel.metadata, "global_scratch_size", 0)
    if needed > shared_bytes or scratch:
        raise _failure(f"it needs {needed} bytes of shared memory, and {scratch} of scratch")
    parameters = kernel.asm["llir"].partition(f"@{code.symbol}(")[2].partition("\n")[0].count("%")
    image = Image(code.symbol, kernel.kernel, needed, parameters - len(signature))
    return image, kernel.asm.get("ptx") or kernel.asm["amdgcn"]


def _failure(reason: str) -> GeneratorFailed:
    return GeneratorFailed([TritonGenerator.name], f"Triton could not compile a kernel: {reason}")
