"""Finding WebGPU's adapters, and learning what one of them really does."""

import contextlib
import functools
import os
from collections.abc import Iterator

import numpy as np
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from zyxc.backends.gpu.driver import Adapter
from zyxc.backends.wgpu.abilities import Abilities
from zyxc.backends.wgpu.errors import reported
from zyxc.graph.dtypes import Array
from zyxc.kernel.gpu.target import GpuTarget

FEATURES = {"shader-int64", "shader-f64", "subgroup", "subgroups", "timestamp-query"}
_MOST_GROUP_THREADS, _MOST_GROUP_BYTES = 1024, 48 << 10
# Vulkan's drivers may claim a million for a kernel, but one bind group holds far fewer.
_MOST_BINDINGS = GpuTarget.arguments
# WebGPU does not tell how many units a GPU has, so these are typical.
_UNITS = {"DiscreteGPU": 40, "IntegratedGPU": 12}
_CPU_UNITS = 4

# A driver may choose the size of subgroups for each kernel. These are the least, by vendor.
_NVIDIA, _AMD, _APPLE, _INTEL, _MESA = 0x10DE, 0x1002, 0x106B, 0x8086, 0x10005
_LEAST_SUBGROUPS = {_NVIDIA: 32, _AMD: 32, _APPLE: 32, _INTEL: 8, _MESA: 8}
_LEAST_SUBGROUP = 4

_PROBE_THREADS, _PROBE_STEPS = 64, 70_000
_PROBE = f"""@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@compute @workgroup_size({_PROBE_THREADS})
fn probe(@builtin(local_invocation_index) thread: u32) {{ BODY }}"""
_COUNTING = """var steps = 0u;
while steps < words[thread] { steps++; }
words[thread] = steps;"""
_EXCHANGING = "words[thread] = subgroupShuffleXor(thread, words[thread]);"


@contextlib.contextmanager
def _without_device_selection() -> Iterator[None]:
    """Mesa's layer for that complains on stderr if there is no desktop session to ask."""
    is_needed = not os.environ.keys() & {"XDG_RUNTIME_DIR", "NODEVICE_SELECT"}
    if is_needed:
        os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        if is_needed:
            del os.environ["NODEVICE_SELECT"]


@functools.cache
def found() -> list[wgpu.GPUAdapter]:
    """The best first. OpenGL's are left out: they repeat the others, and promise less."""
    with reported(), _without_device_selection():
        with contextlib.suppress(RuntimeError):  # The program may have set wgpu up already.
            set_instance_extras(backends=["Primary"])
        every = wgpu.gpu.enumerate_adapters_sync()
    usable = [each for each in every if not each.info["backend_type"].startswith("OpenGL")]
    return sorted(usable, key=lambda adapter: described(adapter)[1:], reverse=True)


def described(adapter: wgpu.GPUAdapter) -> Adapter:
    info, kind = adapter.info, adapter.info["adapter_type"]
    description = f"{info['device']}, {info['backend_type']} {info['description']}".strip()
    return Adapter(description, kind in _UNITS, kind == "DiscreteGPU")


def opened(adapter: wgpu.GPUAdapter) -> wgpu.GPUDevice:
    """Asked for no limits, wgpu gives the adapter's own."""
    return adapter.request_device_sync(required_features=sorted(FEATURES & adapter.features))


def abilities_of(device: wgpu.GPUDevice) -> Abilities:
    limits = device.limits
    return Abilities(
        has_i64="shader-int64" in device.features,
        bindings=min(limits["max-storage-buffers-per-shader-stage"], _MOST_BINDINGS),
        binding_bytes=limits["max-storage-buffer-binding-size"],
        groups_across=limits["max-compute-workgroups-per-dimension"],
        loop_steps=_loop_steps(device),
    )


def target_of(device: wgpu.GPUDevice, abilities: Abilities) -> GpuTarget:
    limits = device.limits
    return GpuTarget(
        units=_UNITS.get(device.adapter.info["adapter_type"], _CPU_UNITS),
        group_threads=min(
            limits["max-compute-invocations-per-workgroup"],
            limits["max-compute-workgroup-size-x"],
            _MOST_GROUP_THREADS,
        ),
        group_bytes=min(limits["max-compute-workgroup-storage-size"], _MOST_GROUP_BYTES),
        offset_bytes=limits["min-storage-buffer-offset-alignment"],
        subgroup=_subgroup(device),
        arguments=abilities.bindings,
        has_f64=abilities.has_i64 and "shader-f64" in device.features,  # for its bits
    )


def _loop_steps(device: wgpu.GPUDevice) -> int | None:
    """Older versions of lavapipe end a thread's loops early, and say nothing."""
    steps = int(_probed(device, _COUNTING, _PROBE_STEPS).min())
    return steps if steps < _PROBE_STEPS else None


def _subgroup(device: wgpu.GPUDevice) -> int:
    """WebGPU does not promise that neighbouring threads form a subgroup, so that is tried."""
    if not device.features & {"subgroup", "subgroups"}:
        return 1
    size = _LEAST_SUBGROUPS.get(device.adapter.info["vendor_id"], _LEAST_SUBGROUP)
    partners = _probed(device, _EXCHANGING, size - 1)
    return size if np.array_equal(partners, np.arange(_PROBE_THREADS) ^ (size - 1)) else 1


def _probed(device: wgpu.GPUDevice, body: str, given: int) -> Array:
    """What the threads of one group make of a word each."""
    module = device.create_shader_module(code=_PROBE.replace("BODY", body))
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
    words = np.full(_PROBE_THREADS, given, np.uint32)
    buffer = device.create_buffer_with_data(data=words, usage="STORAGE | COPY_SRC")
    entries = [{"binding": 0, "resource": buffer}]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    encoder = device.create_command_encoder()
    work = encoder.begin_compute_pass()
    work.set_pipeline(pipeline)
    work.set_bind_group(0, group)
    work.dispatch_workgroups(1)
    work.end()
    device.queue.submit([encoder.finish()])
    return np.frombuffer(device.queue.read_buffer(buffer), np.uint32)
