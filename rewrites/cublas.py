"""Matrix products by cuBLAS, if the nvidia-cublas wheel is installed.

There is no estimate, so one is used only after it has been measured to be faster.
"""

import functools
import itertools
import sys
from pathlib import Path
from typing import Any

import numpy as np

import zyxc
from zyxc.backends.cuda.cublas import Gemm
from zyxc.rewrites.blas import PRODUCTS, is_worth_a_call, sizes_of

_DTYPES = {"": zyxc.DType.F32, "/bf16": zyxc.DType.BF16, "/f16": zyxc.DType.F16}


def register() -> None:
    if (library := _library()) is None:
        return
    for (suffix, dtype), variant in itertools.product(_DTYPES.items(), PRODUCTS):
        product, shapes, transposed = PRODUCTS[variant]
        example = [np.empty(shape, dtype.numpy) for shape in shapes]
        kernel = functools.partial(_source, library, *transposed)
        name, reference = f"cublas-matmul{variant}{suffix}", _widening(product)
        zyxc.register_pattern(name, reference, example, kernel, "cuda", when=is_worth_a_call)


def _widening(product: Any) -> Any:
    return lambda left, right: product(left.float(), right.float())


def _library() -> Path | None:
    """It is large, so only a plan that calls it loads it."""
    files = (Path(folder, "nvidia/cu13/lib/libcublas.so.13").absolute() for folder in sys.path)
    return next(filter(Path.is_file, files), None)


def _source(library: Path, left: bool, right: bool, match: Any) -> zyxc.Source:
    dtype, build = match.inputs[0].dtype.name, (str(library), library.stat().st_size)
    gemm = Gemm(*sizes_of(match, right), left, right, dtype, *build)
    return zyxc.Source(gemm.source, groups=1, threads=1)
