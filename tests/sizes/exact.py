"""Comparing a tape whose sizes vary with the same function at exact sizes.

The padded program runs on the interpreter, with garbage beyond each size, so nothing is compiled.
"""

import itertools
import warnings

import numpy as np

import zyxc
from zyxc import Dim, Tensor
from zyxc.backends.reference import ReferenceRunner
from zyxc.graph.sizes.masks import UNUSED
from zyxc.graph.sizes.padding import padded
from zyxc.plan.hooks import intercepting
from zyxc.plan.varying import VaryingRunner
from zyxc.tensor.tracing.frozen import FrozenTape

_REFUSALS = (zyxc.ZyxcError, IndexError, ValueError, ZeroDivisionError)
_TOLERANCES = {2: 3e-2, 4: 2e-4, 8: 1e-9}  # by a float's bytes


class _PoisonedRunner(ReferenceRunner):
    """Inputs arrive padded with garbage, and what a mask calls unused becomes garbage too."""

    def bind(self, slot, contents):
        is_filler = (slot, UNUSED) in self._program.sizes
        super().bind(slot, np.full_like(contents, 77) if is_filler else contents)


def poison(runner):
    """Fill the padding of a VaryingRunner's inputs with NaN, or with large integers."""
    for buffer in runner._buffers.values():
        buffer[...] = 101 if buffer.dtype.kind in "iub" else np.nan


def _on_the_interpreter(planner, program, options):
    plan = planner(program, options)
    if program.symbols:
        fixed = padded(program)
        runner = VaryingRunner(program, fixed, _PoisonedRunner(fixed.program))
        object.__setattr__(plan, "runner", lambda: runner)
    return plan


class Varying:
    """`function` and its gradients, frozen with a Dim for every axis that has one of `sizes`."""

    def __init__(self, function, arrays, sizes, orders=1, examples=None, least=1, **options):
        self._function, self._arrays, self._orders = function, arrays, orders
        self._options = options
        self.dims = {size: Dim(f"n{size}", size + 3, least) for size in sizes}
        self.frozen = self._frozen(
            [
                Tensor(x).dynamic({at: self.dims[n] for at, n in enumerate(shape) if n in sizes})
                for x, shape in zip(
                    self.arrays_at(examples or {}), map(np.shape, arrays), strict=True
                )
            ]
        )

    def _frozen(self, tensors) -> FrozenTape:
        with zyxc.Tape() as tape, intercepting(_on_the_interpreter):
            found = latest = _flattened(self._function(*tensors))
            sources = [x for x in tensors if x.dtype.is_float]
            for _ in range(self._orders if sources else 0):
                terms = [(y * (y.detach() * 3).cos()).sum() for y in latest if y.dtype.is_float]
                latest = tape.gradient(sum(terms[1:], terms[0]), sources) if terms else []
                found = found + latest
            return tape.freeze(found, tensors, device="reference", **self._options)

    def arrays_at(self, sizes):
        """The examples, cut short or repeated."""
        return [
            x[np.ix_(*(np.arange(sizes.get(n, n)) % max(n, 1) for n in x.shape))] if x.ndim else x
            for x in self._arrays
        ]

    def check(self, sizes):
        """False if a guard refuses sizes that the function takes. Raises if it is wrong there."""
        arrays = self.arrays_at(sizes)
        with warnings.catch_warnings(action="ignore"):
            expected = _outcome(lambda: self._frozen(list(map(Tensor, arrays))), arrays)
            if self.dims:
                poison(self.frozen._runner)
            found = _outcome(lambda: self.frozen, arrays)
        if isinstance(found, Exception):
            is_guard = isinstance(found, zyxc.ShapeError) and "held Dim" in str(found)
            assert is_guard or isinstance(expected, Exception), f"at {sizes}: {found!r}"
            return isinstance(expected, Exception)
        assert not isinstance(expected, Exception), f"at {sizes}, nothing said: {expected!r}"
        for at, (one, other) in enumerate(zip(found, expected, strict=True)):
            role = f"result {at} at {sizes}"
            assert (one.shape, one.dtype) == (other.shape, other.dtype), role
            tolerance = 0 if one.dtype.kind in "iub" else _TOLERANCES[one.itemsize]
            pair = (x.astype(np.float64) if tolerance else x for x in (one, other))
            np.testing.assert_allclose(*pair, tolerance, tolerance, err_msg=role)
        return True

    def refused(self):
        """Checks the least and greatest sizes and some between. Those that guards refuse."""
        ranges = [(dim.min, n + 3, 2, n - 1, n + 1, n + 2) for n, dim in self.dims.items()]
        turned = [each[at:] + each[:at] for at, each in zip(itertools.cycle([0, 1, 3]), ranges)]
        tried = dict.fromkeys([*zip(*ranges, strict=True), *zip(*turned, strict=True)])
        every = [dict(zip(self.dims, each, strict=True)) for each in tried]
        return [sizes for sizes in every if not self.check(sizes)]


def _outcome(frozen, arrays):
    try:
        step = frozen()
        zyxc.manual_seed(1)
        return [each.numpy() for each in step.replay(arrays)]
    except _REFUSALS as error:
        return error


def _flattened(results):
    if isinstance(results, tuple | list):
        return [tensor for part in results for tensor in _flattened(part)]
    return [results if isinstance(results, Tensor) else Tensor(results)]
