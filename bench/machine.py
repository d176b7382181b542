"""What the CPU is, and the most that it can do."""

import ctypes
import functools
import platform
import re
import shlex
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from zyxc import settings

_REPEATS = 20_000_000


def describe():
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    model = re.search(r"model name\s*: (.*)", text)
    vectors = next((name for name in ("avx512f", "avx2", "asimd") if name in text.split()), None)
    return (model[1] if model else platform.machine()) + (f" ({vectors})" if vectors else "")


@functools.cache
def _library():
    compiler = shlex.split(settings.current().cc or "cc")
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-O2", native, "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/peak.so"
        source = Path(__file__).with_name("peak.c")
        subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def bandwidth(threads, floats):
    """The bytes a second at which `threads` threads read the F32 array `floats` once."""
    read_all = _library().read_all
    read_all.argtypes = [ctypes.c_void_p, ctypes.c_long]
    share = floats.size // threads // 1024 * 1024
    starts = [floats[at * share :].ctypes.data for at in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(read_all, starts, [share] * threads))
        return 4 * share * threads / (time.perf_counter() - started)


def peak_flops(threads):
    """The best F32 rate that `threads` threads reach on multiply-adds alone, in FLOP a second."""
    multiply_add = _library().multiply_add
    multiply_add.argtypes, multiply_add.restype = [ctypes.c_long], ctypes.c_double
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(12):
            started = time.perf_counter()
            flops = sum(pool.map(multiply_add, [_REPEATS] * threads))
            rates.append(flops / (time.perf_counter() - started))
    return max(rates)
