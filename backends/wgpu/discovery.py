"""Finding WebGPU adapters, and probing a device for its limits and quirks."""

import contextlib
import functools
import os

import numpy as np
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from zyxc.backends.gpu.driver import Adapter, default_variable
from zyxc.backends.wgpu.capabilities import Capabilities
from zyxc.backends.wgpu.errors import translate_errors
from zyxc.backends.wgpu.queue import Dispatch, Queue
from zyxc.graph.dtypes import Array
from zyxc.kernel.gpu.target import GpuTarget

FEATURES = {"shader-int64", "shader-f64", "subgroup", "subgroups", "timestamp-query"}
_MAX_GROUP_THREADS, _MAX_SHARED_BYTES = 1024, 48 << 10
# Vulkan's drivers may claim a million for a kernel, but one bind group holds far fewer.
_MAX_BINDINGS = GpuTarget.arguments
# WebGPU does not tell how many units a GPU has, so these are typical.
_UNITS = {"DiscreteGPU": 40, "IntegratedGPU": 12}
_CPU_UNITS = 4

# A driver may choose the size of subgroups for each kernel. These are the least, by vendor.
_NVIDIA, _AMD, _APPLE, _INTEL, _MESA = 0x10DE, 0x1002, 0x106B, 0x8086, 0x10005
_MIN_SUBGROUPS = {_NVIDIA: 32, _AMD: 32, _APPLE: 32, _INTEL: 8, _MESA: 8}
_MIN_SUBGROUP = 4

_PROBE_THREADS, _PROBE_STEPS = 64, 70_000
_PROBE = f"""@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@compute @workgroup_size({_PROBE_THREADS})
fn probe(@builtin(local_invocation_index) thread: u32) {{ BODY }}"""
_COUNTING = """var steps = 0u;
while steps < words[thread] { steps++; }
words[thread] = steps;"""
_SHUFFLING = "words[thread] = subgroupShuffleXor(thread, words[thread]);"


@functools.cache
def list_adapters() -> list[wgpu.GPUAdapter]:
    """The best first. OpenGL's are left out: they repeat the others, and promise less."""
    # Mesa's layer for selecting a device complains on stderr if there is no desktop session to ask.
    is_off = None if "XDG_RUNTIME_DIR" in os.environ else "1"
    with translate_errors(), default_variable("NODEVICE_SELECT", is_off):
        with contextlib.suppress(RuntimeError):  # The program may have set wgpu up already.
            set_instance_extras(backends=["Primary"])
        every = wgpu.gpu.enumerate_adapters_sync()
    usable = [each for each in every if not each.info["backend_type"].startswith("OpenGL")]
    return sorted(usable, key=lambda adapter: describe(adapter)[1:], reverse=True)


def describe(adapter: wgpu.GPUAdapter) -> Adapter:
    info, kind = adapter.info, adapter.info["adapter_type"]
    description = f"{info['device']}, {info['backend_type']} {info['description']}".strip()
    return Adapter(description, kind in _UNITS, kind == "DiscreteGPU")


def open_device(adapter: wgpu.GPUAdapter) -> wgpu.GPUDevice:
    """Asked for no limits, wgpu gives the adapter's own."""
    return adapter.request_device_sync(required_features=sorted(FEATURES & adapter.features))


def capabilities_of(device: wgpu.GPUDevice) -> Capabilities:
    limits = device.limits
    return Capabilities(
        has_i64="shader-int64" in device.features,
        bindings=min(limits["max-storage-buffers-per-shader-stage"], _MAX_BINDINGS),
        binding_bytes=limits["max-storage-buffer-binding-size"],
        groups_across=limits["max-compute-workgroups-per-dimension"],
        loop_steps=_loop_steps(device),
    )


def target_of(device: wgpu.GPUDevice, capabilities: Capabilities) -> GpuTarget:
    limits = device.limits
    return GpuTarget(
        units=_UNITS.get(device.adapter.info["adapter_type"], _CPU_UNITS),
        group_threads=min(
            limits["max-compute-invocations-per-workgroup"],
            limits["max-compute-workgroup-size-x"],
            _MAX_GROUP_THREADS,
        ),
        group_bytes=min(limits["max-compute-workgroup-storage-size"], _MAX_SHARED_BYTES),
        offset_bytes=limits["min-storage-buffer-offset-alignment"],
        subgroup=_subgroup(device),
        arguments=capabilities.bindings,
        has_f64=capabilities.has_i64 and "shader-f64" in device.features,  # for its bits
    )


def _loop_steps(device: wgpu.GPUDevice) -> int | None:
    """Older versions of lavapipe end a thread's loops early, and say nothing."""
    steps = int(_probe(device, _COUNTING, _PROBE_STEPS).min())
    return steps if steps < _PROBE_STEPS else None


def _subgroup(device: wgpu.GPUDevice) -> int:
    """WebGPU does not promise that neighbouring threads form a subgroup, so that is tried."""
    if not device.features & {"subgroup", "subgroups"}:
        return 1
    size = _MIN_SUBGROUPS.get(device.adapter.info["vendor_id"], _MIN_SUBGROUP)
    partners = _probe(device, _SHUFFLING, size - 1)
    return size if np.array_equal(partners, np.arange(_PROBE_THREADS) ^ (size - 1)) else 1


def _probe(device: wgpu.GPUDevice, body: str, given: int) -> Array:
    """Run `body` on one group, with `given` in each thread's word, and return the words."""
    module = device.create_shader_module(code=_PROBE.replace("BODY", body))
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
    words = np.full(_PROBE_THREADS, given, np.uint32)
    buffer = device.create_buffer_with_data(data=words, usage="STORAGE | COPY_SRC")
    entries = [{"binding": 0, "resource": buffer}]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    queue = Queue(device)
    queue.submit(queue.encoded([Dispatch(pipeline, group, (1,))]))
    return np.frombuffer(queue.read(buffer, words.nbytes), np.uint32)
