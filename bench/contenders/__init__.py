"""One module a framework, each imported only by the process that runs it.

A module's `prepare(entry, problem, weights, batches)` returns a step function and the batches in
the framework's own form. A step takes one batch and returns its result, read back to the host.
"""

import importlib
from dataclasses import dataclass

MODULES = {
    "zyxc": "with_zyxc",
    "torch": "with_torch",
    "torch.nn.LSTM": "with_torch",
    "torch.compile": "with_torch",
    "jax": "with_jax",
    "onnxruntime": "with_onnxruntime",
    "openvino": "with_openvino",
    "tinygrad": "with_tinygrad",
}
PEERS = [name for name in MODULES if name != "zyxc"]
# zyxc with its default search, that again in a second process, and with ever fewer stages.
VARIANTS = [
    f"zyxc:{name}" for name in ("default", "warm", "untuned", "greedy", "unfused", "realize")
]
# zyxc in fast math, with no search for repeated blocks, and with no rules but those of fusion.
VARIANTS += ["zyxc:fast", "zyxc:flat", "zyxc:no-rules"]
# zyxc in low precision, and how far its results may be from F32's, as a share of their length.
LOW_PRECISION = {"zyxc:bf16": 0.02, "zyxc:f16": 0.003, "zyxc:int8": 0.1}
VARIANTS += LOW_PRECISION
MODULES |= dict.fromkeys(VARIANTS, "with_zyxc_variants")
# PyTorch's model and optimizer under torch.compile(backend="zyxc").
VARIANTS.append("zyxc:torch.compile")
MODULES["zyxc:torch.compile"] = "with_torch"
# zyxc with Python's loops in place of `scan`, and another checkout of zyxc, which gets those too.
VARIANTS.append("zyxc:unrolled")
RELEASE = "zyxc:release"
MODULES |= dict.fromkeys(["zyxc:unrolled", RELEASE], "with_zyxc")
# These compile every step of a loop.
UNROLLING = ("torch.compile", "tinygrad", "zyxc:torch.compile", "zyxc:unrolled", RELEASE)
_MOST_UNROLLED_STEPS = 100
FROM_ONNX = ("onnxruntime", "openvino")
GPU_PEERS = ["torch", "torch.nn.LSTM", "torch.compile"]
DEFAULT_PEERS = [name for name in PEERS if name != "tinygrad"]


@dataclass(frozen=True)
class Entry:
    """One contender's part in a race. `tune` and `disable` are for zyxc's freeze."""

    contender: str
    workload: str
    scale: str
    threads: int
    tune: float | None = None
    disable: tuple[str, ...] = ()
    folder: str = ""  # holds the weights, and receives the first results
    device: str = "c"  # zyxc's. With any other, PyTorch uses its GPU too.
    is_emulated: bool = False  # The device is really the CPU, so that is where PyTorch stays.
    precision: str | None = None  # for all contenders; PyTorch's is autocast
    release: str | None = None  # the checkout whose zyxc package RELEASE imports


def framework_of(contender):
    return importlib.import_module(f"{__name__}.{MODULES[contender]}")


def takes_part(contender, problem):
    if problem.name == "dispatch":
        return contender in ("zyxc", "jax")
    if contender == "zyxc:realize":
        return problem.trains
    if contender == "zyxc:int8":
        return not problem.trains and bool(problem.sketch()[0])
    if contender == "torch.nn.LSTM":
        return problem.name == "lstm"
    if contender == "zyxc:unrolled":
        return hasattr(problem.size, "steps")
    return contender not in FROM_ONNX or not problem.trains


def skip_reason(contender, problem):
    """Why a contender that could run `problem` is not asked to, if it is not."""
    steps = getattr(problem.size, "steps", 0)
    if contender in UNROLLING and steps > _MOST_UNROLLED_STEPS:
        return f"it would unroll and compile all {steps} steps"
    return None
