"""A CUDA GPU on the host, under zyxc's real runtime, the real cuda-bindings and the real NVRTC.

python -m tests.cuda.emulator pytest -m gpu -k cuda
"""

import functools
import os
from pathlib import Path
from types import SimpleNamespace

from tests.cuda.emulator import native


def environment(folder):
    """The variables under which a process finds the emulator when it imports pycuda."""
    (folder / "pycuda").mkdir(parents=True, exist_ok=True)
    (folder / "pycuda/__init__.py").touch()
    (folder / "pycuda/driver.py").write_text("from tests.cuda.emulator.pycuda_driver import *\n")
    paths = [folder, Path(__file__).parents[3], os.environ.get("PYTHONPATH")]
    return {
        native.FOLDER: str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
    }


def libraries(folder):
    """A folder in which zyxc finds cuBLASLt and cuDNN, once it is on the path."""
    (file := folder / "nvidia/cu13/lib/libcublasLt.so.13").parent.mkdir(parents=True)
    file.symlink_to(gpu().cublas.path)
    (folder / "cudnn.py").write_text("from tests.cuda.emulator.cudnn_frontend import *\n")
    return folder


@functools.cache
def gpu():
    """Loads it as libcuda.so.1, for the rest of the process."""
    # These need cuda-bindings, whose absence is for the tests to report.
    from tests.cuda.emulator import hardware, libcublas, libcuda
    from zyxc.backends.cuda.compiler import Compiler

    def compiled(self, code, original=Compiler.compiled):
        image, log = original(self, code)
        return hardware.with_source(image, code), log

    Compiler.compiled = compiled
    driver = libcuda.Driver()
    driver.library = native.implement("libcuda.so.1", driver.functions())
    cublas = libcublas.Cublas(driver)
    cublas.path = Path(native.implement("emulated-cublas", cublas.functions())._name)
    return SimpleNamespace(driver=driver, cublas=cublas)
