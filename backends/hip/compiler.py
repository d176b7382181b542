"""Compiling for AMD's GPUs, with hipRTC or Triton."""

import os
from typing import Any

from rocm.bindings import hiprtc

from zyxc.backends.executable import Code
from zyxc.backends.gpu import triton
from zyxc.backends.gpu.rtc import Image, RuntimeCompiler
from zyxc.backends.hip.dialect import SHARED_BYTES

# A value that is computed twice must have the same bits, so only the written multiply-adds fuse.
# Only the loops with a pragma are unrolled, since unrolling a matmul's outer loop makes it spill.
_GENERATED_OPTIONS = ("-O3", "-ffp-contract=off", "-fno-unroll-loops", "-w")


class Compiler(RuntimeCompiler):
    name, bindings = "hipRTC", hiprtc

    def __init__(self, architecture: str, warp: int, version: int) -> None:
        """`architecture` may list features, as in `gfx942:xnack-`. `version` is the runtime's."""
        super().__init__(version)  # `hiprtcVersion` is the same in every release.
        self._architecture, self._warp = architecture, warp

    def _options(self, code: Code) -> list[str]:
        headers = f"-I{os.environ.get('ROCM_PATH') or '/opt/rocm'}/include"
        own = _GENERATED_OPTIONS if code.support is not None else [headers]
        return [f"--offload-arch={self._architecture}", *own]

    def _destroy(self, program: Any) -> None:
        hiprtc.hiprtcDestroyProgram(program.createRef())

    def compiled(self, code: Code) -> tuple[Image, str]:
        if code.language:
            target = "hip", self._architecture.partition(":")[0], self._warp
            return triton.compiled(code, target, SHARED_BYTES)
        return self._run(code, "Code")
