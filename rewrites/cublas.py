"""Matrix products by cuBLAS, if the nvidia-cublas wheel is installed.

There is no estimate, so one is used only after it has been measured to be faster.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np

import zyxc
from zyxc.backends.cuda.cublas import Gemm
from zyxc.rewrites.blas import PRODUCTS, is_worth_a_call, sizes_of


def register() -> None:
    if (library := _library()) is None:
        return
    for variant, (reference, shapes, transposed) in PRODUCTS.items():
        example = [np.empty(shape, np.float32) for shape in shapes]
        kernel = functools.partial(_source, library, *transposed)
        name = f"cublas-matmul{variant}"
        zyxc.register_pattern(name, reference, example, kernel, "cuda", when=is_worth_a_call)


def _library() -> Path | None:
    """It is large, so only a plan that calls it loads it."""
    files = (Path(folder, "nvidia/cu13/lib/libcublas.so.13").absolute() for folder in sys.path)
    return next(filter(Path.is_file, files), None)


def _source(library: Path, left: bool, right: bool, match: Any) -> zyxc.Source:
    dtype, build = match.inputs[0].dtype.name, (str(library), library.stat().st_size)
    gemm = Gemm(*sizes_of(match, right), left, right, dtype, *build)
    return zyxc.Source(gemm.source, groups=1, threads=1)
