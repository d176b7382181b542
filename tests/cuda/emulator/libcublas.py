"""cuBLASLt, as far as zyxc calls it, with the numbers and the order of cublasLt.h."""

import ctypes
from ctypes import c_int
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.cuda.emulator.libcuda import put, require

_DTYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}
_COMPUTE_32F, _FAST_TF32 = 68, 77
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_BATCH_COUNT, _BATCH_OFFSET = 5, 6
# The size of each attribute.
_OF_MATMUL, _OF_LAYOUT = {3: 4, 4: 4, 7: 4, 8: 8}, {5: 4, 6: 8}
_OF_PREFERENCE = {1: 8, 3: 4, 5: 4, 6: 4, 7: 4, 8: 4}
_ALGORITHMS = 2


def array_at(address, dtype, shape, strides):
    """`strides` count elements."""
    size = np.dtype(dtype).itemsize
    span = 1 + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * size)).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[step * size for step in strides])


class Cublas:
    def __init__(self, driver):
        self._driver = driver
        self.steps = 1  # that a product puts on the stream, which is the library's own affair

    def functions(self):
        names = (name for name in dir(self) if name.startswith("cublas"))
        return {name: self._driver.guarded(getattr(self, name)) for name in names}

    def _get(self, handle):
        return self._driver.get(handle, SimpleNamespace)

    def _set(self, sizes, handle, attribute, value, size):
        require(sizes.get(attribute) == size)
        self._get(handle).set[attribute] = int.from_bytes(ctypes.string_at(value, size), "little")

    def cublasLtCreate(self, out):
        self._driver.new(out, SimpleNamespace())

    def cublasLtMatmulDescCreate(self, out, compute: c_int, scale: c_int):
        require(compute in (_COMPUTE_32F, _FAST_TF32) and scale == 0)
        self._driver.new(out, SimpleNamespace(compute=compute, set={_EPILOGUE: 1}))

    def cublasLtMatmulDescSetAttribute(self, handle, attribute: c_int, value, size):
        self._set(_OF_MATMUL, handle, attribute, value, size)

    def cublasLtMatrixLayoutCreate(self, out, kind: c_int, rows, columns, pitch):
        require(pitch >= rows)
        shape = SimpleNamespace(rows=rows, columns=columns, pitch=pitch, set={_BATCH_COUNT: 1})
        shape.dtype = _DTYPES[kind]
        self._driver.new(out, shape)

    def cublasLtMatrixLayoutSetAttribute(self, handle, attribute: c_int, value, size):
        self._set(_OF_LAYOUT, handle, attribute, value, size)

    def cublasLtMatmulPreferenceCreate(self, out):
        self._driver.new(out, SimpleNamespace(set={}))

    def cublasLtMatmulPreferenceSetAttribute(self, handle, attribute: c_int, value, size):
        self._set(_OF_PREFERENCE, handle, attribute, value, size)

    def cublasLtMatmulAlgoGetHeuristic(
        self, handle, matmul, a, b, c, d, preference, wanted: c_int, results, count
    ):
        for each in (handle, matmul, a, b, c, d):
            self._get(each)
        require(all(self._get(preference).set.get(at, 256) <= 16 for at in (5, 6, 7, 8)))
        put(count, min(wanted, _ALGORITHMS), c_int)
        for at in range(min(wanted, _ALGORITHMS)):
            put(results + 96 * at, 0xA160)

    def _matrices(self, address, handle, is_transposed=False):
        """Each lies by columns."""
        own = self._get(handle)
        shape = own.set[_BATCH_COUNT], own.rows, own.columns
        stack = array_at(address, own.dtype, shape, (own.set.get(_BATCH_OFFSET, 0), 1, own.pitch))
        return stack.mT if is_transposed else stack

    def cublasLtMatmul(
        self, handle, matmul, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout,
        algorithm, workspace, workspace_bytes, stream,
    ):  # fmt: skip
        require([ctypes.c_float.from_address(each).value for each in (alpha, beta)] == [1, 0])
        require(ctypes.c_uint64.from_address(algorithm).value == 0xA160)
        require(workspace % 256 == 0 and self._driver.memory.holds(workspace, workspace_bytes))
        settings, compute = dict(self._get(matmul).set), self._get(matmul).compute
        left = self._matrices(a, a_layout, settings.get(_TRANSA))
        right = self._matrices(b, b_layout, settings.get(_TRANSB))
        result = self._matrices(d, d_layout)
        require(left.dtype == right.dtype and result.dtype in (left.dtype, np.float32))
        require(settings[_EPILOGUE] in (1, 2, 4, 6))

        def multiply():
            operands = [each.astype(np.float32) for each in (left, right)]
            if compute == _FAST_TF32:
                operands = [(x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in operands]
            with np.errstate(all="ignore"):
                found = np.matmul(*operands)
                if settings[_EPILOGUE] & 4:  # one for each row
                    rows = result.shape[1]
                    found += array_at(settings[_BIAS_POINTER], result.dtype, (rows, 1), (1, 0))
                result[...] = np.fmax(found, 0) if settings[_EPILOGUE] & 2 else found

        for _ in range(self.steps):
            self._driver.library_work("cublas", stream, multiply)
