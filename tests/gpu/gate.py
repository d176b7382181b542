"""One small function, and a user's kernel for it in each GPU's language."""

import numpy as np

import zyxc
from tests.patterns.harness import freeze, normal

SOURCES = {
    "opencl": """__kernel void zyxc_kernel(
        __global const float *a, __global const float *b, __global float *y) {
      int i = get_global_id(1) * get_global_size(0) + get_global_id(0);
      if (i < SIZE) y[i] = a[i] * b[i] + a[i];
    }""",
    "cuda": """extern "C" __global__ void zyxc_kernel(const float *a, const float *b, float *y) {
      int i = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
      if (i < SIZE) y[i] = a[i] * b[i] + a[i];
    }""",
    "wgpu": """@group(0) @binding(0) var<storage, read> a: array<f32>;
    @group(0) @binding(1) var<storage, read> b: array<f32>;
    @group(0) @binding(2) var<storage, read_write> y: array<f32>;
    @compute @workgroup_size(32)
    fn zyxc_kernel(@builtin(global_invocation_id) id: vec3<u32>) {
      let i = id.y * 64u + id.x;
      if (i < SIZE) { y[i] = a[i] * b[i] + a[i]; }
    }""",
}
ARRAYS = normal((100,), (100,))


def gated(a, b):
    return a * b + a


def registered(gpu, size=100, text=None, **launch):
    source = (text or SOURCES[gpu]).replace("SIZE", str(size))
    launch = {"groups": (2, 2), "threads": (32,)} | launch
    return zyxc.register_pattern(
        "gated", gated, ARRAYS, lambda _: zyxc.Source(source, **launch), gpu, force=True
    )


def frozen_gate(**options):
    return freeze(lambda _, a, b: [gated(a, b)], ARRAYS, **options)


def assert_right(frozen):
    np.testing.assert_allclose(frozen.replay(ARRAYS)[0].numpy(), gated(*ARRAYS), atol=1e-6)
