"""Matrix products by OpenBLAS, if the scipy-openblas32 wheel is installed.

There is no estimate, so one is used only after it has been measured to be faster.
"""

import functools
import importlib.util
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

import zyxc

# Below this many multiply-adds, a call spends too much of its time packing its operands.
_MIN_MULTIPLY_ADDS = 2**23
# By variant suffix: the reference, its example's shapes, and which operands are transposed.
PRODUCTS: dict[str, Any] = {
    "": (lambda a, b: a @ b, [(2, 3), (3, 5)], (False, False)),
    "/left-transposed": (lambda a, b: a.T @ b, [(3, 2), (3, 5)], (True, False)),
    "/right-transposed": (lambda a, b: a @ b.T, [(2, 3), (5, 3)], (False, True)),
    "/linear": (lambda a, b: a.linear(b), [(7, 2, 3), (5, 3)], (False, True)),
}


def register() -> None:
    if (library := _library()) is None:
        return
    for variant, (reference, shapes, transposed) in PRODUCTS.items():
        example = [np.empty(shape, np.float32) for shape in shapes]
        kernel = functools.partial(_source, library, *transposed)
        name = f"blas-matmul{variant}"
        zyxc.register_pattern(name, reference, example, kernel, "c", when=is_worth_a_call)


def _library() -> Path | None:
    """Found without importing the wheel, which would load it and start its threads."""
    spec = importlib.util.find_spec("scipy_openblas32")
    folders = map(Path, spec.submodule_search_locations or ()) if spec else ()
    files = (file for folder in folders for file in sorted(folder.glob("lib/libscipy_openblas*")))
    return next((file for file in files if file.suffix in (".so", ".dylib")), None)


def is_worth_a_call(match: Any) -> bool:
    sizes = [math.prod(each.shape) for each in (*match.inputs, *match.outputs)]
    return math.prod(sizes) >= _MIN_MULTIPLY_ADDS**2 and max(sizes) < 2**31


def sizes_of(match: Any, is_right_transposed: bool) -> tuple[int, int, int]:
    """M, N and K."""
    *rows, columns = match.outputs[0].shape
    return math.prod(rows), columns, match.inputs[1].shape[is_right_transposed]


def _source(library: Path, left: bool, right: bool, match: Any) -> zyxc.Source:
    m, n, k = sizes_of(match, right)
    # In octal, no character of the path means anything to C.
    path = "".join(f"\\{byte:03o}" for byte in os.fsencode(library))
    settings = {
        "ROWS": m,
        "COLUMNS": n,
        "DEPTH": k,
        "LEFT_TRANSPOSED": int(left),
        "RIGHT_TRANSPOSED": int(right),
        "LIBRARY": f'"{path}" /* {library.stat().st_size} bytes: another build is timed anew */',
    }
    defines = "".join(f"#define {name} {value}\n" for name, value in settings.items())
    return zyxc.Source(defines + Path(__file__).with_suffix(".c").read_text())
