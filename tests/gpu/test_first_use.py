"""A GPU's first use tries each template, and plans do without those that fail."""

import numpy as np
import pytest

import zyxc
from tests import devices
from tests.patterns.harness import assert_agree, freeze, normal
from zyxc import Tensor, settings
from zyxc.backends.devices import backend_for
from zyxc.backends.gpu import platforms
from zyxc.backends.opencl import dialect
from zyxc.graph.ops import Op
from zyxc.kernel.gpu.grid import GpuBuilder
from zyxc.kernel.gpu.group_reduce import Team
from zyxc.kernel.gpu.shared_tiles import SharedTile
from zyxc.plan.cache import first_use
from zyxc.tune.measure.worker import WORKER, WorkerUnavailable
from zyxc.tune.verify.probes import probes

ARRAYS = normal((50, 40), (40, 30))


@pytest.fixture
def fresh(gpu, empty_cache, monkeypatch):
    monkeypatch.setattr(platforms, "_disqualified", set())
    return gpu


def layer(_, x, weight):
    return [(x @ weight).softmax(-1)]


def assert_right(step):
    assert_agree(step, freeze(layer, ARRAYS, device="reference"), ARRAYS)


def test_every_template_is_tried(gpu):
    backend = backend_for(gpu, settings.current())
    wanted = {"gpu-rows", "gpu-scan", "gpu-scatter", "gpu-contraction", "tiled"}
    assert {each.name for each in probes(backend, {})} >= wanted
    assert first_use.left_out(gpu, settings.current()) == {}


def test_oneapi_passes_with_subgroups(monkeypatch):
    """Its compiler drops some tests of a bare thread index, and kernels then write past the end."""
    device = devices.use(devices.ONEAPI, monkeypatch)
    assert "subgroups" in {
        each.name for each in probes(backend_for(device, settings.current()), {})
    }
    assert first_use.left_out(device, settings.current()) == {}


def test_subgroups_that_are_too_small_are_left_out(empty_cache, monkeypatch):
    device = devices.use(devices.ONEAPI, monkeypatch)
    smaller = dialect._SUBGROUPS.replace("size(16)", "size(4)")
    monkeypatch.setattr(dialect, "_SUBGROUPS", smaller)
    with pytest.warns(zyxc.ZyxcWarning, match="subgroups is left out.*subgroups of 4"):
        step = freeze(layer, ARRAYS)
    assert step.plan.device == device
    assert_right(step)


def test_a_faulty_template_is_left_out_and_remembered(fresh, monkeypatch):
    def misplaced(self, k_tile, mn, k, value, original=SharedTile._store):
        original(self, k_tile, mn // 2, k, value)

    monkeypatch.setattr(SharedTile, "_store", misplaced)
    for _ in range(2):
        with pytest.warns(zyxc.ZyxcWarning, match="gpu-contraction is left out.*wrong values"):
            step = freeze(layer, ARRAYS)
        assert step.plan.device == fresh and "gpu-contraction is left out" in step.explain()
        assert_right(step)
        first_use.left_out.cache_clear()  # as in a later process, which tries nothing
        monkeypatch.setattr(first_use, "failures", None)


@pytest.mark.parametrize("has_worker", [True, False])
def test_a_device_that_fails_is_not_the_default(fresh, has_worker, monkeypatch):
    def unavailable():
        raise WorkerUnavailable("it admits one process")

    monkeypatch.setattr(Team, "all_reduce", lambda self, totals, subgroup: dict(totals))
    monkeypatch.setattr(platforms, "real_gpus", lambda: [fresh])
    monkeypatch.delenv("ZYXC_BACKEND")
    if not has_worker:
        monkeypatch.setattr(WORKER, "start", unavailable)
    assert Tensor([1.0]).device == fresh
    with pytest.warns(zyxc.ZyxcWarning, match="gpu-rows"):
        step = freeze(layer, ARRAYS)
    assert step.plan.device == Tensor([1.0]).device == "c"
    assert_right(step)


def test_only_programs_that_need_a_faulty_template_leave_the_device(fresh, monkeypatch):
    def wrong(self, value, extent, original=GpuBuilder.bind):
        return original(self, self.apply(Op.ADD, value, value), extent)

    monkeypatch.setattr(GpuBuilder, "bind", wrong)
    with pytest.warns(zyxc.ZyxcWarning, match="gpu-scatter"):
        assert freeze(layer, ARRAYS).plan.device == fresh
        arrays = [np.zeros(4, np.float32), np.array([1, 1, 2]), np.ones(3, np.float32)]
        step = freeze(lambda _, x, at, y: [x.scatter_add(0, at, y)], arrays)
    assert step.plan.device == "c" and step.replay(arrays)[0].tolist() == [0, 2, 1, 0]
