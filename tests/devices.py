"""The devices that tests run on.

OpenCL and WebGPU run anywhere, on a GPU that the CPU emulates if there is no other. That is slow,
so the large tables give them a fixed sample unless pytest has `--unsampled`. Tests marked `gpu` run
whole, on real hardware only.
"""

import zlib

import pytest

from tests.availability import unavailable
from zyxc.backends.gpu.platforms import PLATFORMS, survey

ANYWHERE = ("opencl", "wgpu")
GPUS = [
    *ANYWHERE,
    *(pytest.param(f"real-{name}", marks=pytest.mark.gpu) for name in PLATFORMS),
]


def use(parameter, monkeypatch):
    """Make a parameter from `GPUS`, or any other backend, the default device. Gives its name."""
    name = parameter.removeprefix("real-")
    if name in PLATFORMS:
        adapters, obstacle, _ = survey(name)
        if name != parameter and not (adapters and adapters[0].is_real):
            pytest.skip(f"{name} reaches no real GPU")
        if not adapters:
            unavailable(f"{name}: {obstacle}")
    monkeypatch.setenv("ZYXC_BACKEND", name)
    return name


def is_sampled(config, parameter, name, one_in):
    """Whether the test called `name` runs on that device."""
    is_whole = parameter not in ANYWHERE or config.getoption("--unsampled")
    return is_whole or zlib.crc32(f"{parameter} {name}".encode()) % one_in == 0
