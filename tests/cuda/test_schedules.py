"""Any legal schedule gives the interpreter's answer, on tensor cores too."""

import itertools
import random

import pytest

from tests import devices
from tests.gpu import sizes
from tests.gpu.operations import every_operation_on
from tests.gpu.schedules import faults
from tests.kernel import fused_ops
from tests.kernel.checking import executable_of, faults_among
from tests.patterns.harness import assert_agree
from tests.precision import products as narrow
from tests.tiled import attention
from zyxc import DType, settings
from zyxc.backends.cuda.dialect import target_of
from zyxc.backends.devices import backend_for
from zyxc.kernel.gpu.generator import GpuGenerator
from zyxc.kernel.gpu.grid import GpuBuilder
from zyxc.kernel.ir.index import fixed
from zyxc.kernel.ir.loops import Access, Define, Space, Store, walk
from zyxc.tune.verify.checker import Checker, Rejected

TRANSPOSES = ("mk,kn->mn", "mk,nk->mn", "km,kn->mn", "km,nk->mn")


def product(equation, **sizes):
    shapes = (tuple(map(sizes.get, labels)) for labels in equation[:-4].split(","))
    return equation, *shapes, narrow.as_it_is


PRODUCTS = [product(each, m=40, n=72, k=136) for each in TRANSPOSES]
PRODUCTS += [each for each in narrow.PRODUCTS if each[0] != "mk,k->m"]


def loaded(backend, fused_op, kernel):
    return backend.load(executable_of(backend, fused_op, kernel))


def seeds(request):
    return range(4 if request.config.getoption("--unsampled") else 1)


def test_random_schedules(emulated, request):
    backend = backend_for("cuda", settings.current())
    for seed in seeds(request):
        names = (x for x in fused_ops.CASES if devices.is_sampled(request.config, "opencl", x, 3))
        assert faults(backend, names, f"cuda {seed}") == []


@pytest.mark.parametrize("name", ["softmax", "weight gradient", "half", "scan"])
def test_sizes_that_vary(cuda, name):
    backend = backend_for("cuda", settings.current())
    kernels = list(sizes.drawn(backend, name, 0, {"tensor": 1} if name == "half" else {}))
    assert ("mma_f16" in kernels[-1][2].codes[0].source) == (name == "half")
    assert faults_among(kernels, backend) == []


@pytest.mark.parametrize("at", range(len(PRODUCTS)))
def test_random_schedules_on_tensor_cores(cuda, at, request):
    backend = backend_for("cuda", settings.current())
    if not backend.target.has_tensor_cores:
        pytest.skip("this GPU is older than sm_80")
    for seed in seeds(request):
        chance, dtype = random.Random(f"{at} {seed}"), (DType.BF16, DType.F16)[(at + seed) % 2]
        fused_op = narrow.fused_op_of(PRODUCTS[at], (dtype, dtype), chance)
        generator = GpuGenerator(fused_op, backend.target)
        drawn = (fused_ops.random_schedule(generator.template, chance) for _ in itertools.count())
        schedule = next(each for each in drawn if each["tensor"] and each["ahead"] >= (at < 4))
        assert generator.template.canonicalize(schedule) == schedule
        kernel = generator.kernel(schedule)
        assert f"mma_{dtype.name.lower()}" in backend.render(kernel).codes[0].source
        Checker(fused_op, is_strict=True).check(loaded(backend, fused_op, kernel), limit=0)


def never_transposed(self, row, transposed, original=GpuBuilder.load_fragments):
    return original(self, row, False)


@pytest.mark.parametrize(
    ("method", "fault"), [("barrier", lambda self: None), ("load_fragments", never_transposed)]
)
def test_the_emulator_finds_a_planted_fault(emulated, method, fault, monkeypatch):
    monkeypatch.setattr(GpuBuilder, method, fault)
    backend = backend_for("cuda", settings.current())
    fused_op = narrow.fused_op_of(PRODUCTS[0], (DType.BF16, DType.BF16), random.Random(2))
    generator = GpuGenerator(fused_op, backend.target)
    schedule = generator.template.default | {"tensor": 1, "down": 16, "across": 16}
    runner = loaded(backend, fused_op, generator.kernel(generator.template.canonicalize(schedule)))
    with pytest.raises(Rejected):
        Checker(fused_op, is_strict=False).check(runner, limit=0)


@pytest.mark.parametrize("name", ["F32", "F64", "F16", "BF16", "I8", "U16", "I32", "U64", "Bool"])
def test_every_operation(emulated, name):
    fused_op = every_operation_on(DType[name])
    backend = backend_for("cuda", settings.current())
    generator = GpuGenerator(fused_op, backend.target)
    runner = loaded(backend, fused_op, generator.kernel(generator.template.default | {"vector": 2}))
    Checker(fused_op, is_strict=False).check(runner, limit=0)


def test_attention(emulated):
    arrays = attention.operands((1, 2), 35, 67, 5, 17, shared=(1, 1))
    both = attention.both_ways(attention.sdpa(is_causal=True), arrays, disable=["triton"])
    assert_agree(*both, arrays)


def default_of(equation, dtype, architecture, size=2048):
    shapes = product(equation, m=size, n=size, k=size)
    fused_op = narrow.fused_op_of(shapes, (dtype, dtype), random.Random(2))
    generator = GpuGenerator(fused_op, target_of(architecture, 108))
    return generator, generator.template.default


@pytest.mark.parametrize(
    ("dtype", "architecture", "tensor"),
    [(DType.BF16, 80, 1), (DType.F16, 90, 1), (DType.F16, 75, 0), (DType.I8, 80, 0)],
)
def test_the_default_takes_tensor_cores_where_it_can(dtype, architecture, tensor):
    _, schedule = default_of("mk,kn->mn", dtype, architecture)
    assert (schedule["tensor"], schedule["ahead"]) == (tensor, 1)


def worst_conflict(access):
    """The most words that one bank has to serve at once, to the threads of the first warp."""
    itemsize, worst = access.buffer.dtype.itemsize, 1
    words = max(1, access.width * itemsize // 4)
    for first in range(0, 32, 32 // words):  # Wide accesses go by half or quarter warps.
        touched = set()
        for thread in range(first, first + 32 // words):
            values = {x: fixed(thread * (x.name == "thread")) for x in access.index.variables}
            start = access.index.substitute(values).offset * itemsize // 4
            touched.update(range(start, start + words))
        worst = max(worst, *(sum(x % 32 == bank for x in touched) for bank in range(32)))
    return worst


@pytest.mark.parametrize("equation", TRANSPOSES)
@pytest.mark.parametrize("architecture", [75, 80])
@pytest.mark.parametrize("size", [1021, 2048])
def test_shared_tiles_have_no_bank_conflicts(equation, architecture, size):
    generator, default = default_of(equation, DType.F16, architecture, size)
    for depth in (8, 16, 32):
        kernel = generator.kernel(generator.template.canonicalize(default | {"depth": depth}))
        statements = list(walk(kernel.functions[0].body))
        accesses = [each.access for each in statements if isinstance(each, Store)]
        accesses += [each.attr for each in statements if isinstance(each, Define)]
        shared = [x for x in accesses if isinstance(x, Access) and x.buffer.space is Space.SHARED]
        assert set(map(worst_conflict, shared)) == {1}, (default, depth)
