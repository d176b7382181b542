"""Building the emulator's shared libraries."""

import ctypes
import functools
import hashlib
import inspect
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = "EMULATED_CUDA"  # the variable that names a folder for them


def library(source, *flags):
    """The path of a library that is built once for all processes."""
    digest = hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:24]
    path = Path(os.environ[FOLDER]) / f"{digest}.so"
    if not path.exists():
        own = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-shared", "-fPIC", "-w", f"-I{HERE}", "-xc++", "-", "-xnone", *flags]
        subprocess.run([*command, "-o", own], input=source, text=True, check=True)
        own.rename(path)
    return str(path)


@functools.cache
def exported(soname, names):
    """A library of functions, each also as `_v2`, that jump to wherever `implement` says."""
    words = ", ".join(f"a{at}" for at in range(24))
    parameters = words.replace("a", "long a")
    lines = [f"int (*to_{name})({parameters});" for name in names]
    for name in names:
        lines.append(f"int {name}({parameters}) {{ return to_{name}({words}); }}")
        lines.append(f'int {name}_v2({parameters}) __attribute__((alias("{name}")));')
    source = "\n".join(['extern "C" {', *lines, "}"])
    return ctypes.CDLL(library(source, f"-Wl,-soname,{soname}"))


def implement(soname, functions):
    """Load a library whose functions are Python's. An argument is 64 bits unless annotated."""
    loaded = exported(soname, tuple(functions))
    loaded.callbacks = []
    for name, function in functions.items():
        given = (each.annotation for each in inspect.signature(function).parameters.values())
        types = [ctypes.c_uint64 if each is inspect.Parameter.empty else each for each in given]
        loaded.callbacks.append(callback := ctypes.CFUNCTYPE(ctypes.c_int, *types)(function))
        address = ctypes.cast(callback, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(loaded, f"to_{name}").value = address
    return loaded
