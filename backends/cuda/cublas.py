"""Matrix products by cuBLAS. The code of one is a line that describes it."""

from __future__ import annotations

import ctypes
import json
from ctypes import POINTER, byref, c_float, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

from zyxc.backends.executable import Code
from zyxc.errors import BackendError

_MARK = "#pragma zyxc cublas "
# From cublas_api.h and library_types.h.
_DATA_TYPES = {"F32": 0, "F16": 2, "BF16": 14}
_COMPUTE_32F = 68  # does not round operands to TF32
_GEMM_DEFAULT = -1
_MATRIX = [c_void_p, c_int, c_int]  # the address, type and pitch
_SCALAR = [POINTER(c_float)]
_SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [
        c_void_p,
        *[c_int] * 5,
        *_SCALAR,
        *_MATRIX * 2,
        *_SCALAR,
        *_MATRIX,
        c_int,
        c_int,
    ],
}
WORKSPACE_BYTES = 32 << 20  # the most that its manual recommends for any GPU


class Gemm(NamedTuple):
    """A product of row-major operands of one `dtype`, summed and stored in F32."""

    rows: int
    columns: int
    depth: int
    is_left_transposed: bool
    is_right_transposed: bool
    dtype: str
    library: str
    library_bytes: int  # Another build is timed anew.

    @property
    def source(self) -> str:
        return _MARK + json.dumps(self._asdict())

    @classmethod
    def of(cls, code: Code) -> Gemm | None:
        is_marked = code.source.startswith(_MARK)
        return cls(**json.loads(code.source.removeprefix(_MARK))) if is_marked else None


class Cublas:
    """A handle in the current context. A product allocates nothing, so it can be captured."""

    def __init__(self, library: str, stream: int, workspace: int) -> None:
        try:
            self._library = ctypes.CDLL(library)
        except OSError as error:
            raise BackendError(
                f"cuBLAS could not be loaded ({error}); install nvidia-cublas again, or freeze "
                "with disable=['cublas-matmul']"
            ) from None
        self._handle = c_void_p()
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasSetStream_v2", self._handle, stream)  # It resets the workspace.
        self._call("cublasSetWorkspace_v2", self._handle, workspace, WORKSPACE_BYTES)

    def enqueue(self, gemm: Gemm, addresses: tuple[int, ...]) -> None:
        """cuBLAS reads by columns, so it is asked for the transpose: right.T @ left.T."""
        (left, right, result), kind = addresses, _DATA_TYPES[gemm.dtype]
        self._call(
            "cublasGemmEx",
            self._handle,
            *(gemm.is_right_transposed, gemm.is_left_transposed),
            *(gemm.columns, gemm.rows, gemm.depth),
            byref(c_float(1)),
            *(right, kind, gemm.depth if gemm.is_right_transposed else gemm.columns),
            *(left, kind, gemm.rows if gemm.is_left_transposed else gemm.depth),
            byref(c_float(0)),
            *(result, _DATA_TYPES["F32"], gemm.columns),
            *(_COMPUTE_32F, _GEMM_DEFAULT),
        )

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, name)
        function.argtypes = _SIGNATURES[name]
        if status := function(*arguments):
            raise BackendError(
                f"{name} failed with cuBLAS's status {status}; freeze with "
                "disable=['cublas-matmul']"
            )
