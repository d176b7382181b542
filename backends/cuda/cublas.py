"""Batched GEMMs with epilogues, by cuBLASLt. Numbers are from cublasLt.h and library_types.h."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Mapping
from ctypes import POINTER, byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from zyxc.errors import BackendError

_DATA_TYPES = {"F32": 0, "F16": 2, "BF16": 14}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_PLAIN, _RELU, _BIAS = 1, 2, 4
_BATCH_COUNT, _BATCH_OFFSET = 5, 6
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _MIN_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_IN_COMPUTE_TYPE = 2  # Split-K's other schemes round partial sums to the result's type.
_ALIGNMENT = 16  # of every argument


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


_OUT, _SET = POINTER(c_void_p), [c_void_p, c_int, c_void_p, c_size_t]
_SIGNATURES: dict[str, list[Any]] = {
    "Create": [_OUT],
    "MatmulDescCreate": [_OUT, c_int, c_int],
    "MatmulDescSetAttribute": _SET,
    "MatrixLayoutCreate": [_OUT, c_int, c_uint64, c_uint64, c_int64],
    "MatrixLayoutSetAttribute": _SET,
    "MatmulPreferenceCreate": [_OUT],
    "MatmulPreferenceSetAttribute": _SET,
    "MatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, POINTER(_Heuristic), POINTER(c_int)],
    "Matmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}


def location() -> Path | None:
    """The wheel's own file, whatever `LD_LIBRARY_PATH` says. It is large, so it is loaded late."""
    files = (Path(folder, "nvidia/cu13/lib/libcublasLt.so.13").absolute() for folder in sys.path)
    return next(filter(Path.is_file, files), None)


class Cublas:
    """A handle in the current context. A call allocates nothing, so it can be captured."""

    workspace_bytes = 32 << 20  # the most that its manual recommends for any GPU

    def __init__(self, stream: int, workspace: int) -> None:
        self._library = ctypes.CDLL(str(location()))
        self._stream, self._workspace = stream, workspace
        self._handle = self._new("Create")
        self._preference = self._new("MatmulPreferenceCreate")
        settings: dict[int, Any] = dict.fromkeys(_MIN_ALIGNMENTS, c_uint32(_ALIGNMENT))
        settings[_MAX_WORKSPACE] = c_uint64(self.workspace_bytes)
        settings[_REDUCTION_SCHEMES] = c_uint32(_IN_COMPUTE_TYPE)
        self._set("MatmulPreference", self._preference, settings)

    def prepared(self, call: Mapping[str, Any]) -> Callable[[Mapping[str, int]], None]:
        """It is column-major, so it is asked for the transpose: B.T @ A.T."""
        (batch, m, n, k), (flips_a, flips_b) = call["sizes"], call["transposed"]
        given, stored = (_DATA_TYPES[name] for name in call["dtypes"])
        compute = _COMPUTE_32F_FAST_TF32 if call["is_fast"] and not given else _COMPUTE_32F
        gemm, has_bias = self._new("MatmulDescCreate", compute, 0), "bias" in call["roles"]
        epilogue = (_BIAS * has_bias | _RELU * call["has_relu"]) or _PLAIN
        settings = {_TRANSA: flips_b, _TRANSB: flips_a, _EPILOGUE: epilogue}
        self._set("MatmulDesc", gemm, {name: c_int(value) for name, value in settings.items()})
        if has_bias:  # The heuristics look at its alignment.
            self._set("MatmulDesc", gemm, {_BIAS_POINTER: c_void_p(self._workspace + _ALIGNMENT)})
        b = self._layout(given, batch, *((k, n) if flips_b else (n, k)))
        a = self._layout(given, batch, *((m, k) if flips_a else (k, m)))
        c = self._layout(stored, batch, n, m)
        wanted, count = call["algorithm"] + 1, c_int()
        found = (_Heuristic * wanted)()
        problem = self._handle, gemm, b, a, c, c, self._preference
        self._call("MatmulAlgoGetHeuristic", *problem, wanted, found, byref(count))
        if count.value < wanted:
            raise BackendError(f"it has {count.value} algorithms for this")

        def enqueue(at: Mapping[str, int]) -> None:
            if has_bias:
                self._set("MatmulDesc", gemm, {_BIAS_POINTER: c_void_p(at["bias"])})
            self._call(
                "Matmul",
                *(self._handle, gemm),
                *(byref(c_float(1)), at["b"], b, at["a"], a),
                *(byref(c_float(0)), at["c"], c, at["c"], c),
                *(byref(found[-1].algorithm), self._workspace, self.workspace_bytes, self._stream),
            )

        return enqueue

    def _layout(self, kind: int, batch: int, rows: int, columns: int) -> c_void_p:
        layout = self._new("MatrixLayoutCreate", kind, rows, columns, rows)
        settings = {_BATCH_COUNT: c_int(batch), _BATCH_OFFSET: c_int64(rows * columns)}
        self._set("MatrixLayout", layout, settings)
        return layout

    def _new(self, name: str, *arguments: int) -> c_void_p:
        self._call(name, byref(made := c_void_p()), *arguments)
        return made

    def _set(self, kind: str, subject: c_void_p, settings: Mapping[int, Any]) -> None:
        for name, value in settings.items():
            self._call(f"{kind}SetAttribute", subject, name, byref(value), ctypes.sizeof(value))

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, f"cublasLt{name}")
        function.argtypes = _SIGNATURES[name]
        if status := function(*arguments):
            raise BackendError(f"cublasLt{name} gave status {status}")
