"""A vector times a large matrix reads a few whole rows at a time."""

import numpy as np
import pytest

from zyxc import Tape, Tensor
from zyxc.kernel.cpu.map_reduce import MapReduce


@pytest.mark.parametrize("shape", [(512, 1024), (771, 389)])
def test_a_vector_times_a_large_matrix(shape, monkeypatch, empty_cache):
    # With wide vectors, the cost model finds plain strips as good.
    modelled = MapReduce.seconds
    monkeypatch.setattr(MapReduce, "seconds", lambda own, x: modelled(own, x) + (x["split"] != 2))
    random = np.random.default_rng(0)
    x, w = random.standard_normal((1, shape[0]), "f"), random.standard_normal(shape, "f")
    inputs = [Tensor(x), Tensor(w)]
    with Tape(inputs) as tape:
        step = tape.freeze([(inputs[0] @ inputs[1]).relu()], device="c", tune=0)
    assert [kernel.schedule["split"] for kernel in step.plan.kernels] == [2]
    for scale in (1, 2):  # No total is left over from the first replay.
        (found,) = step.replay([x * scale, w])
        np.testing.assert_allclose(found.numpy(), np.maximum(x * scale @ w, 0), atol=1e-3)
