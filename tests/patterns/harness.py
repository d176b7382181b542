"""Freezing a function with one built-in pattern forced on it, and running it without any."""

import contextlib

import numpy as np

import zyxc
from zyxc import Tensor
from zyxc.plan.patterns import registry


@contextlib.contextmanager
def forced(*names):
    """Yields the names of the other patterns. Small cases would not be worth a pattern's kernel."""
    entries = registry.active_patterns()
    assert set(names) <= {entry.name for entry in entries}
    for entry in entries:
        entry.is_forced = entry.name in names
        vars(entry).pop("identity", None)
    try:
        yield [entry.name for entry in entries if entry.name not in names]
    finally:
        for entry in entries:
            entry.is_forced = False
            vars(entry).pop("identity", None)


def freeze(function, arrays, **options):
    inputs = [Tensor(array) for array in arrays]
    with zyxc.Tape(inputs) as tape:
        return tape.freeze(function(tape, *inputs), **options)


def patterns_in(frozen):
    return sorted(kernel.pattern for kernel in frozen.plan.kernels if kernel.pattern)


def freeze_with(names, function, arrays):
    """The plan with those patterns in it, and the interpreter's."""
    with forced(*names):
        frozen = freeze(function, arrays)
    assert patterns_in(frozen) == sorted(names), frozen.explain()
    return frozen, freeze(function, arrays, device="reference")


def assert_agree(frozen, reference, arrays, tolerance=2e-5):
    for got, expected in zip(frozen.replay(arrays), reference.replay(arrays), strict=True):
        np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=tolerance, atol=tolerance)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]
