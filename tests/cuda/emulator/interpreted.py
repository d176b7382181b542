"""Triton's source, on Triton's interpreter. That checks indices and arithmetic, not races."""

import functools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from zyxc.backends.executable import Code
from zyxc.backends.gpu.triton import definitions
from zyxc.graph.dtypes import DType
from zyxc.graph.interpreter import evaluate
from zyxc.graph.ops import ELEMENTWISE, Op
from zyxc.graph.program import Instruction

_BUILDER = interpreter.InterpreterBuilder
_HIDDEN_POINTERS = 2


def _widened(handle):
    is_bfloat = handle.dtype.scalar == tl.bfloat16
    return (handle.data.view(ml_dtypes.bfloat16) if is_bfloat else handle.data).astype(np.float32)


def _cast(self, source, kind, original=_BUILDER.cast_impl):
    """The interpreter's own BF16 truncates, where a GPU rounds."""
    if kind.scalar == tl.bfloat16:
        bits = source.data.astype(ml_dtypes.bfloat16).view(np.uint16)
        return interpreter.TensorHandle(bits, tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = interpreter.TensorHandle(_widened(source), tl.float32)
    return original(self, source, kind)


def _dot(self, a, b, total, precision, _):
    """Its own multiplies BF16's bits as integers, and has no TF32."""
    operands = _widened(a), _widened(b)
    if a.dtype.scalar == tl.float32 and precision.name != "IEEE":
        operands = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in operands)
    return interpreter.TensorHandle(np.matmul(*operands) + total.data, tl.float32)


def _binary(self, a, b, op, original=_BUILDER.binary_op):
    """Its own gives a comparison the operands' type, which shows when a scalar is broadcast."""
    result = original(self, a, b, op)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _reduced(self, given, original=interpreter.ReduceOps.apply_impl):
    """A function of our own would be called for each element."""
    if extreme := {"maximum": np.max, "minimum": np.min}.get(self.combine_fn.__name__):
        return self.min_max(given[0], extreme)
    return original(self, given)


def _sum(values, axis):
    """`tl.sum` is a jitted function, unless Triton was imported only to interpret."""
    return tl.reduce(values, axis, tl.standard._sum_combine)


def _function(op, *operands):
    arrays = np.broadcast_arrays(*(each.handle.data for each in operands))
    result = evaluate(Instruction(op, (), arrays[0].shape, DType.F32, None), list(arrays))
    kind = max((each.type for each in operands), key=lambda each: each.is_block())
    return tl.tensor(interpreter.TensorHandle(np.asarray(result), tl.float32), kind)


_BUILDER.cast_impl, _BUILDER.create_dot, _BUILDER.binary_op = _cast, _dot, _binary
interpreter.ReduceOps.apply_impl = _reduced
_NAMES = {Op.ROUND: "rint", Op.REM: "fmod"}
_LIBDEVICE = SimpleNamespace(
    **{_NAMES.get(op, op.name.lower()): functools.partial(_function, op) for op in ELEMENTWISE}
)


class _Language:
    sum = staticmethod(_sum)

    def __getattr__(self, name):
        return getattr(tl, name)


class Kernel:
    """As `kernels.Kernel` is."""

    def __init__(self, source, warp=32):
        found = definitions(Code(source, 1), lambda function: function, _LIBDEVICE)
        self._function = interpreter.InterpretedFunction(found["zyxc_kernel"]).rewrite()
        found["language"], found["tl"] = tl, _Language()
        self._types = [tl.str_to_ty(each, None) for each in found["SIGNATURE"].values()]
        self.most_threads = warp * found["OPTIONS"]["num_warps"]
        self.sizes = [8] * (len(self._types) + _HIDDEN_POINTERS)

    def run(self, groups, threads, addresses):
        assert threads == (self.most_threads, 1, 1) and not any(x % 16 for x in addresses)
        pointers = [
            tl.tensor(interpreter.TensorHandle(np.array([address], np.uint64), kind), kind)
            for kind, address in zip(self._types, addresses, strict=False)
        ]
        names = list(self._function.__code__.co_varnames[: len(pointers)])
        with np.errstate(all="ignore"):
            interpreter.GridExecutor(self._function, names, tuple(groups))(*pointers)
        return True
