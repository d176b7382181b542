"""A GPU beside a like one, and on a machine with no C compiler."""

import numpy as np

from tests.patterns.harness import normal
from tests.tiled.forcing import forced, tiled
from zyxc import Tape, Tensor, settings
from zyxc.backends.devices import backend_for
from zyxc.plan.cache.first_use import left_out


def test_a_plan_stored_for_a_like_gpu_names_this_one(gpu, empty_cache, monkeypatch):
    def devices_named():
        x = Tensor.ones(8)
        with Tape(x) as tape:
            plan = tape.freeze([x * 2]).plan
        return {plan.device, *(kernel.device for kernel in plan.kernels)}

    left_out(gpu, settings.current())
    with monkeypatch.context() as patch:
        patch.setattr(backend_for(gpu, settings.current()), "device", f"{gpu}:1")
        assert devices_named() == {f"{gpu}:1"}
    assert devices_named() == {gpu}


def test_attention_needs_no_c_compiler(gpu, empty_cache, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    q, k, v = map(Tensor, normal(*[(1, 2, 16, 8)] * 3))
    with forced(), Tape(q, k, v) as tape:
        frozen = tape.freeze([q.scaled_dot_product_attention(k, v)])
    assert tiled(frozen.plan.kernels)
    expected = q.scaled_dot_product_attention(k, v).numpy()
    np.testing.assert_allclose(frozen.replay([q, k, v])[0], expected, atol=1e-5)
