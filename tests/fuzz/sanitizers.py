"""Running generated C and the pool under the compiler's sanitizers."""

import dataclasses
import math
import os
import re
import shlex
import subprocess
from typing import NamedTuple
from unittest import mock

import numpy as np

from zyxc.backends.c.dialect import CPrinter
from zyxc.backends.c.runtime import arenas
from zyxc.backends.c.runtime.runner import CRunner
from zyxc.graph.host import memory


class Sanitizer(NamedTuple):
    flags: str
    runtime: str  # Python is not built with it, so it must be loaded before anything else.
    options: dict[str, str]


SANITIZERS = {
    "address": Sanitizer(
        # Checks that are calls compile much faster than checks that are spelled out.
        "-fsanitize=address,undefined -fno-sanitize-recover=all -O1 "
        "--param=asan-instrumentation-with-call-threshold=0",
        "libasan.so",
        {"ASAN_OPTIONS": "detect_leaks=0:redzone=256:quarantine_size_mb=16:malloc_context_size=0"},
    ),
    "thread": Sanitizer(
        "-fsanitize=thread -O1", "libtsan.so", {"TSAN_OPTIONS": "halt_on_error=1:die_after_fork=0"}
    ),
}


def compiler():
    return shlex.split(os.environ.get("CC", "cc"))


def runtime_of(name):
    """The path of the sanitizer's library, or None if the compiler has none."""
    asked = [*compiler(), f"-print-file-name={SANITIZERS[name].runtime}"]
    path = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.strip()
    return path if os.path.isabs(path) else None


def environment(name):
    """For a new process that is to run under the sanitizer."""
    flags, _, options = SANITIZERS[name]
    return {"CC": f"{shlex.join(compiler())} {flags}", "LD_PRELOAD": runtime_of(name), **options}


def keep_buffers_apart():
    """Give each value and each local buffer an allocation of just its size, from now on.

    AddressSanitizer sees only the ends of allocations, and a plan shares a few among all of them.
    """
    load, code = CRunner.__init__, CPrinter.code

    def load_apart(runner, executable, binaries):
        load(runner, executable, binaries)
        for buffer, place in enumerate(executable.places):
            if place.kind == "arena":
                garbage = np.full(place.type.nbytes, 0xFF, np.uint8)
                runner._set_buffer(buffer, garbage.view(place.type.dtype.numpy))

    def code_with_arrays(printer, function, arguments):
        printed = code(printer, function, arguments)
        source = printed.source
        for local in function.locals:
            pointer = rf"\*{local.name} = \(void \*\).*;"
            source, count = re.subn(pointer, f"{local.name}[{local.size}];", source)
            assert count == 1, f"{local.name} is no longer declared as a pointer into scratch"
        return dataclasses.replace(printed, source=source)

    mock.patch.object(CRunner, "__init__", load_apart).start()
    mock.patch.object(CPrinter, "code", code_with_arrays).start()
    mock.patch.object(arenas, "_WORTH_SHARING", math.inf).start()
    mock.patch.object(memory, "_WORTH_ALIGNING", math.inf).start()
