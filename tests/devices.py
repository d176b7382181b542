"""The devices that tests run on.

OpenCL and WebGPU run anywhere, on a GPU that the CPU emulates if there is no other. Tests marked
`gpu` run on real hardware only. Compiling for either is slow, so the large tables give them a fixed
sample unless pytest has `--unsampled`.
"""

import zlib

import pytest

from tests.availability import unavailable
from zyxc.backends.gpu import platforms
from zyxc.backends.gpu.platforms import PLATFORMS, device_name, survey

ANYWHERE = ("opencl", "wgpu")
ONEAPI = "oneapi"  # OpenCL, on Intel's runtime for CPUs
_INTEL = "Intel(R) OpenCL"
GPUS = [
    *ANYWHERE,
    *(pytest.param(f"real-{name}", marks=pytest.mark.gpu) for name in platforms.GPUS),
]


def use(parameter, monkeypatch):
    """Make a parameter from `GPUS`, or any other backend, the default device. Gives its name."""
    name = parameter.removeprefix("real-")
    if name == ONEAPI:
        found = [at for at, x in enumerate(survey("opencl").adapters) if _INTEL in x.description]
        if not found:
            unavailable("needs oneAPI's OpenCL runtime")
        name = device_name("opencl", found[-1])
    elif name in PLATFORMS:
        adapters, obstacle, _ = survey(name)
        if name != parameter and not (adapters and adapters[0].is_real):
            pytest.skip(f"{name} reaches no real GPU")
        if not adapters:
            unavailable(f"{name}: {obstacle}")
    monkeypatch.setenv("ZYXC_BACKEND", name)
    return name


def is_sampled(config, parameter, name, one_in):
    """Whether the test called `name` runs on that device."""
    is_whole = str(parameter).removeprefix("real-") not in PLATFORMS or config.getoption(
        "--unsampled"
    )
    return is_whole or zlib.crc32(f"{parameter} {name}".encode()) % one_in == 0
