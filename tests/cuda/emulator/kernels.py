"""CUDA or HIP source as functions of the host, which run on fibers."""

import ctypes
import functools
import math
import re

from tests.cuda.emulator.native import HERE, library

_ENTRY = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\((\d+)[^)]*\)\s*)?(\w+)\(([^)]*)\)")
_ASSEMBLY = re.compile(r'\basm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);', re.DOTALL)
_OPERAND = re.compile(r'"[=+]?[a-z]"\((.*?)\)(?=\s*(?:[,:]|$))')
# A misaligned vector or an index outside an array is a fault, as it is or may be on a GPU.
_FLAGS = (
    "-ffp-contract=off",
    "-fno-builtin",
    "-fsanitize=alignment,bounds",
    "-fsanitize-undefined-trap-on-error",
)
_SHARED_MEMORY = """
__shared__ __attribute__((used, aligned(16))) char never_empty[16];
extern char __start_shared_memory[], __stop_shared_memory[];
char *shared_bounds[] = {__start_shared_memory, __stop_shared_memory};
"""


class Kernel:
    def __init__(self, source, warp=32):
        bound, self._name, parameters = _ENTRY.search(source).groups()
        self.most_threads = int(bound or 1024)
        self.sizes = [8 if "*" in each else 4 for each in parameters.split(",") if each.strip()]
        self._source, self._warp, self._library = source, warp, None

    def _definition(self):
        source = _ASSEMBLY.sub(_as_call, self._source.replace('extern "C"', ""))
        pointers = ", ".join(["void *"] * len(self.sizes))
        arguments = ", ".join(f"given[{at}]" for at in range(len(self.sizes)))
        call = f"((void (*)({pointers})){self._name})({arguments})"
        return f'{source}\nextern "C" void RUN(void **given) {{ {call}; }}'

    def run(self, groups, threads, addresses):
        """Whether it ended without a fault."""
        assert math.prod(threads) <= self.most_threads
        given = (ctypes.c_uint64 * len(addresses))(*addresses)
        sizes = (ctypes.c_uint * 6)(*groups, *threads)
        return _fibers().run_grid(
            self._entry, given, sizes, self._library.shared_bounds, self._warp
        )


def build(kernels):
    """Those that are new go into one library, since starting the compiler takes most time."""
    if new := [kernel for kernel in dict.fromkeys(kernels) if kernel._library is None]:
        parts = (
            f"namespace kernel_{at} {{\n{kernel._definition().replace('RUN', f'run_{at}')}\n}}"
            for at, kernel in enumerate(new)
        )
        source = "\n".join(['#include "fibers.h"', _SHARED_MEMORY, *parts])
        loaded = ctypes.CDLL(library(source, *_FLAGS, _fibers()._name))
        for at, kernel in enumerate(new):
            kernel._library, kernel._entry = loaded, loaded[f"run_{at}"]


@functools.cache
def _fibers():
    source = (HERE / "fibers.cpp").read_text()
    loaded = ctypes.CDLL(library(source, "-O2", "-U_FORTIFY_SOURCE", "-fno-builtin"))
    loaded.run_grid.restype = ctypes.c_bool
    return loaded


def _as_call(assembly):
    instruction, _, places = "".join(re.findall('"([^"]*)"', assembly[1])).partition(" ")
    operands = _OPERAND.findall(assembly[2])
    ordered = ", ".join(operands[int(at)] for at in re.findall(r"%(\d+)", places))
    return f"ptx::{instruction.replace('.', '_')}({ordered});"
