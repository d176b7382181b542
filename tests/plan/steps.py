"""Freezing a function of arrays on the C backend."""

import numpy as np

from zyxc import Tape, Tensor


def arrays(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def frozen(function, *shapes, **options):
    """The frozen function, once it has given the reference backend's values."""
    data = arrays(*shapes)
    inputs = list(map(Tensor, data))
    with Tape(inputs) as tape:
        outputs = function(*inputs)
        step = tape.freeze(outputs, device="c", **options)
    expected = tape.freeze(outputs, device="reference").replay(data)
    for found, wanted in zip(step.replay(data), expected, strict=True):
        np.testing.assert_allclose(
            found, wanted, rtol=1e-4, atol=1e-5 * np.abs(wanted.numpy()).max()
        )
    return step
