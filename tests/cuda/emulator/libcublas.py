"""cuBLAS, as far as zyxc calls it, with the numbers and the order of cublas_api.h."""

import ctypes
from ctypes import c_int
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.cuda.emulator.hardware import Stream
from tests.cuda.emulator.libcuda import require

_DTYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}
_COMPUTE_32F, _GEMM_DEFAULT = 68, -1


class Cublas:
    def __init__(self, driver):
        self._driver = driver
        self.steps = 1  # that a product puts on the stream, which is the library's own affair

    def functions(self):
        names = (name for name in dir(self) if name.startswith("cublas"))
        return {name: self._driver.guarded(getattr(self, name)) for name in names}

    def cublasCreate(self, out):
        self._driver.new(out, SimpleNamespace(stream=0, has_workspace=False))

    def cublasSetStream(self, handle, stream):
        state = self._driver.get(handle, SimpleNamespace)
        state.stream, state.has_workspace = stream, False

    def cublasSetWorkspace(self, handle, address, nbytes):
        require(address % 256 == 0 and self._driver.memory.holds(address, nbytes))
        self._driver.get(handle, SimpleNamespace).has_workspace = True

    def _matrix(self, address, kind, rows, columns, pitch, is_transposed=False):
        """It lies by columns."""
        if is_transposed:
            return self._matrix(address, kind, columns, rows, pitch).T
        nbytes = pitch * columns * np.dtype(_DTYPES[kind]).itemsize
        require(pitch >= rows and self._driver.memory.holds(address, nbytes))
        stored = np.frombuffer((ctypes.c_char * nbytes).from_address(address), _DTYPES[kind])
        return stored.reshape(columns, pitch).T[:rows]

    def cublasGemmEx(
        self, handle, transa: c_int, transb: c_int, m: c_int, n: c_int, k: c_int, alpha,
        a, a_type: c_int, lda: c_int, b, b_type: c_int, ldb: c_int, beta,
        c, c_type: c_int, ldc: c_int, compute_type: c_int, algorithm: c_int,
    ):  # fmt: skip
        state = self._driver.get(handle, SimpleNamespace)
        # Without a workspace it would allocate, which a graph within a graph may not.
        require(state.has_workspace or not self._driver.get(state.stream, Stream).capture)
        require((compute_type, algorithm) == (_COMPUTE_32F, _GEMM_DEFAULT) and a_type == b_type)
        require([ctypes.c_float.from_address(each).value for each in (alpha, beta)] == [1, 0])
        left = self._matrix(a, a_type, m, k, lda, transa)
        right = self._matrix(b, b_type, k, n, ldb, transb)
        result = self._matrix(c, c_type, m, n, ldc)

        def multiply():
            with np.errstate(all="ignore"):
                result[...] = left.astype(np.float32) @ right.astype(np.float32)

        for _ in range(self.steps):
            self._driver.enqueue(state.stream, multiply)
