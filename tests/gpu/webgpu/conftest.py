import dataclasses

import pytest

from tests import devices
from zyxc.backends.devices import backend_for
from zyxc.backends.gpu import platforms
from zyxc.backends.gpu.memory import Device

_GUARANTEED_BINDINGS = 8


@pytest.fixture(params=["wgpu", pytest.param("real-wgpu", marks=pytest.mark.gpu)], autouse=True)
def webgpu(request, monkeypatch):
    return devices.use(request.param, monkeypatch)


@pytest.fixture
def restrict(webgpu, empty_cache, monkeypatch):
    """Makes "wgpu" a new device with only the bindings that WebGPU guarantees, and returns it.

    wgpu itself enforces that limit, and the lack of the features that it is `without`.
    """
    from zyxc.backends.wgpu import discovery, driver

    monkeypatch.setattr("zyxc.plan.planner.left_out", lambda *_: {})  # Some limits are far too low.

    def restricted(without=(), **changes):
        adapter = discovery.list_adapters()[0]
        device = adapter.request_device_sync(
            required_features=discovery.FEATURES & adapter.features - set(without),
            required_limits={"max-storage-buffers-per-shader-stage": _GUARANTEED_BINDINGS},
        )
        capabilities = dataclasses.replace(discovery.capabilities_of(device), **changes)
        own = Device("wgpu", driver.WgpuDriver(device, capabilities))
        monkeypatch.setitem(platforms._opened, "wgpu", own)
        backend_for.cache_clear()
        return device

    yield restricted
    backend_for.cache_clear()
