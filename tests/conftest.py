import gc
import os
import tempfile
from pathlib import Path

import pytest

from tests import clock, devices
from tests.availability import unavailable
from tests.hip import emulator as hip_emulator
from zyxc.backends.gpu.triton import version as triton_version

# Every test in these runs on every device. Elsewhere, emulated GPUs get one test in a few.
_ON_EVERY_DEVICE = ("tests/test_cases.py", "tests/gpu/")
_ONE_IN = 12
# These are marked `slow` whole, as is every test on an emulated GPU.
_SLOW = tuple(
    f"tests/{path}"
    for paths in (
        "bench/ cuda/ distributed/ export/ farm/ fuzz/ gpu/ hip/ load/ tenstorrent/ test_packaging",
        "backends/test_packaged_compiler kernel/test_schedules manual/test_code nn/test_examples",
        "cli/test_doctor cli/test_train cli/test_tune onnx/test_cases onnx/test_exporters",
        "precision/test_plans pytorch/test_compiling pytorch/test_draws pytorch/test_models",
        "pytorch/test_sizes readers/ tapes/test_jit_stateful tune/test_checks",
        "ops/test_table.py::test_frozen[functional sizes/test_work tiled/test_forms",
        "backends/test_cache.py::test_work_goes_on test_cases.py::test_stale_binary",
    )
    for path in paths.split()
)
# The default of 700 spends a tenth of a run on graphs that reference counts free anyway.
_ALLOCATIONS_PER_COLLECTION = 50_000


def pytest_addoption(parser):
    parser.addoption("--unsampled", action="store_true", help="run all tests on emulated GPUs too")
    parser.addoption("--suite", choices=["quick", "slow"], help="without or only `slow` tests")


def pytest_configure(config):
    """Keep the user's cache and settings out of the tests. Workers inherit the same folder."""
    config.addinivalue_line("markers", "gpu: needs a real GPU, and runs only under `-m gpu`")
    config.addinivalue_line("markers", "unsampled: runs on emulated GPUs whatever the sample")
    config.addinivalue_line("markers", "slow: left to `make test-slow`")
    clock.install()
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    home = tempfile.TemporaryDirectory(prefix="zyxc-tests-")
    config.add_cleanup(home.cleanup)
    for name in [name for name in os.environ if name.startswith("ZYXC_")]:
        del os.environ[name]
    os.environ.update(ZYXC_CACHE=f"{home.name}/cache", XDG_CONFIG_HOME=home.name, ZYXC_TUNE="0")
    os.environ["ZYXC_BACKEND"] = "c"  # also where there is a GPU
    os.environ["ZYXC_BUSY"] = "keep"  # Tests run side by side.
    # Without bytecode, each of the hundreds of processes that tests start compiles zyxc again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Idle threads of NumPy and PyTorch would spin on the cores that other tests are using.
    os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="passive")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports and tests make nearly a million objects that last, so the collector leaves them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def runs(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        device = given.get("backend") or given.get("compiled")
        if device in devices.ANYWHERE or item.nodeid.startswith(_SLOW):
            item.add_marker("slow")
        if config.getoption("--suite") == ("quick" if item.get_closest_marker("slow") else "slow"):
            return False
        is_whole = item.nodeid.startswith(_ON_EVERY_DEVICE) or item.get_closest_marker("unsampled")
        return is_whole or devices.is_sampled(config, device, item.nodeid, _ONE_IN)

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


@pytest.fixture(params=["reference", "c", *devices.GPUS])
def backend(request, monkeypatch):
    return devices.use(request.param, monkeypatch)


@pytest.fixture(params=["c", *devices.GPUS])
def compiled(request, monkeypatch):
    """The backends that run kernels."""
    return devices.use(request.param, monkeypatch)


@pytest.fixture(params=devices.GPUS)
def gpu(request, monkeypatch):
    return devices.use(request.param, monkeypatch)


@pytest.fixture
def emulated_hip(monkeypatch):
    """Makes an emulated gfx942 the default device, here and in new processes. Gives its runtime."""
    with hip_emulator.as_default(monkeypatch) as runtime:
        yield runtime


@pytest.fixture
def triton(monkeypatch):
    if not triton_version():
        unavailable("needs Triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path(os.environ["ZYXC_CACHE"]).with_name("triton")))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
