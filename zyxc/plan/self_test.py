"""Device smoke tests for `zyxc doctor`, which runs them in the tuner's worker process."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from zyxc.backends.devices import backend_for
from zyxc.errors import BackendError
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.plan.options import Options
from zyxc.plan.planner import plan_for
from zyxc.settings import Settings
from zyxc.tune.verify.checker import time_limit

T = TypeVar("T")


def within(seconds: float, function: Callable[..., T], *arguments: object) -> T:
    """Ends the process if the call takes longer."""
    with time_limit(seconds):
        return function(*arguments)


def description_of(device: str, settings: Settings) -> str:
    backend = backend_for(device, settings)
    return backend.description if backend else f"NumPy {np.__version__}"


def run_small_kernel(device: str, settings: Settings) -> None:
    """Check a matmul followed by tanh, large enough to run on several threads."""
    values = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32) / 8
    left, right = (build.placeholder(slot, (128, 128), DType.F32) for slot in range(2))
    product = build.contract(left, "mk", right, "kn", "mn")
    options = Options(device, 0.0, frozenset(), settings)
    runner = plan_for(Program.capture([left, right], [product.apply(Op.TANH)]), options).runner()
    for slot, array in enumerate(values):
        runner.bind(slot, array)
    error = np.abs(np.tanh(values[0].astype(np.float64) @ values[1]) - runner.run()[0]).max()
    if not error < 1e-5:
        raise BackendError(f"a small kernel gave values that are wrong by {error:.2g}")
