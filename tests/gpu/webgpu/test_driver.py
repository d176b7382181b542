"""The runtime's clock, its failures, and users' own modules."""

import struct

import numpy as np
import psutil
import pytest

import zyxc
from tests.patterns.harness import freeze, normal, patterns_in
from zyxc import Tensor, settings
from zyxc.backends.devices import backend_for
from zyxc.backends.protocol import DeviceLost

ARRAYS = normal((32,))


def negating_module():
    """SPIR-V for `y[i] = -x[i]` on one group of 32 threads, as opcodes and their operands."""
    void, signature, real, word, array, block, whole, element, place, zero = range(1, 11)
    x, y, thread, main, label, at, source, target, value, negated = range(11, 21)
    name = struct.unpack("3I", b"zyxc_kernel\0")
    instructions = [
        *[(17, 1), (14, 0, 1), (15, 5, main, *name, thread), (16, main, 17, 32, 1, 1)],
        # Decorations: the thread's number, the arrays' layout and their bindings.
        *[(71, thread, 11, 29), (71, array, 6, 4), (71, block, 2), (72, block, 0, 35, 0)],
        *[(71, x, 34, 0), (71, x, 33, 0), (71, y, 34, 0), (71, y, 33, 1)],
        # Types and variables.
        *[(19, void), (33, signature, void), (22, real, 32), (21, word, 32, 0), (29, array, real)],
        *[(30, block, array), (32, whole, 12, block), (32, element, 12, real)],
        *[(32, place, 1, word), (43, word, zero, 0)],
        *[(59, whole, x, 12), (59, whole, y, 12), (59, place, thread, 1)],
        # The function.
        *[(54, void, main, 0, signature), (248, label), (61, word, at, thread)],
        *[(65, element, source, x, zero, at), (65, element, target, y, zero, at)],
        *[(61, real, value, source), (127, real, negated, value), (62, target, negated)],
        *[(253,), (56,)],
    ]
    words = [0x07230203, 0x10300, 0, negated + 1, 0]
    for opcode, *operands in instructions:
        words += [len(operands) + 1 << 16 | opcode, *operands]
    return struct.pack(f"{len(words)}I", *words)


def frozen_with(kernel):
    with zyxc.register_pattern("minus", Tensor.neg, ARRAYS, lambda _: kernel, "wgpu", force=True):
        frozen = freeze(lambda _, x: [-x], ARRAYS)
    np.testing.assert_array_equal(frozen.replay(ARRAYS)[0].numpy(), -ARRAYS[0])
    return frozen


def test_a_spirv_module_is_used():
    kernel = zyxc.Binary(negating_module(), groups=1, threads=32)
    assert patterns_in(frozen_with(kernel)) == ["minus"]


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (zyxc.Binary(b"\x7fELF", groups=1, threads=32), "no SPIR-V module"),
        (zyxc.Binary(negating_module()[:-40], groups=1, threads=32), "could not build"),
        (zyxc.Binary(negating_module(), "other", groups=1, threads=32), "could not build other"),
        (zyxc.Binary(negating_module(), groups=1, threads=32, workspace=8), "its 3 arguments"),
        (zyxc.Binary(negating_module(), groups=2**31, threads=32), "spread them over two"),
    ],
)
def test_a_module_that_cannot_run_is_named(kernel, reason):
    with pytest.warns(zyxc.ZyxcWarning, match=reason):
        assert patterns_in(frozen_with(kernel)) == []


@pytest.mark.parametrize("without", [(), ["timestamp-query"]])
def test_either_clock_times_kernels(restrict, without):
    has_clock = "timestamp-query" in restrict(without).features
    runner = freeze(lambda _, x: [x.exp()], ARRAYS)._plan.runner()
    runner.bind(0, *ARRAYS)
    assert 0 < runner.time([], 3) < 60
    assert ("host's clock" in backend_for("wgpu", settings.current()).description) != has_clock


def test_a_lost_device_raises(restrict, capfd):
    device = restrict()
    frozen, tensor = freeze(lambda _, x: [x + 1], ARRAYS), Tensor(*ARRAYS, device="wgpu")
    frozen.replay([tensor])
    device.destroy()
    for action in (
        lambda: frozen.replay([tensor]),
        lambda: frozen.replay(ARRAYS),
        lambda: Tensor(np.ones(9999), device="wgpu"),
        lambda: freeze(lambda _, x: [x * 3], ARRAYS).replay(ARRAYS),
        tensor.numpy,
    ):
        with pytest.raises(DeviceLost, match=r"was lost.*ZYXC_BACKEND=c"):
            action()
    assert capfd.readouterr().err == ""


def test_uploads_that_were_dropped_hold_no_memory():
    array, process = np.ones(4 << 20, np.float32), psutil.Process()
    Tensor(array, device="wgpu").numpy()
    before = process.memory_info().rss
    for _ in range(40):
        last = Tensor(array, device="wgpu")
    assert process.memory_info().rss - before < 8 * array.nbytes
    assert last.numpy().sum() == array.size
