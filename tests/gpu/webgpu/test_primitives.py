"""Each primitive means in WGSL what it does in the interpreter, at the edges of every dtype."""

import itertools
import math

import numpy as np
import pytest

from zyxc import DType, settings
from zyxc.backends.devices import backend_for
from zyxc.backends.executable import Executable
from zyxc.graph import build
from zyxc.graph.interpreter import interpret
from zyxc.graph.ops import BINARY, COMPARISONS, FLOAT_ONLY, TRANSCENDENTAL, UNARY, Op
from zyxc.graph.program import Program
from zyxc.kernel.gpu.soft_floats import OPERATIONS
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.tune.tunable import Generated
from zyxc.tune.verify.checker import argument_types

RESULTS_PER_KERNEL = 6
WIDE_INTEGERS = (DType.I64, DType.U64)
EXACT = [Op.NEG, Op.ABS, Op.FLOOR, Op.CEIL, Op.ROUND, Op.TRUNC, Op.REM, Op.MAX, Op.MIN]
ULPS = {Op.ERFC: 12}  # and 4 for the other functions


@pytest.fixture(params=[DType.F32, DType.F64], ids=str)
def native_float(request):
    if request.param is DType.F64 and not backend_for("wgpu", settings.current()).target.has_f64:
        pytest.skip("this device has no F64")
    return request.param


def in_order(ops):
    return sorted(ops, key=lambda op: op.value)


def both_ways(function, arrays, vector=1):
    """Each result of `function` on nodes, from a kernel with no rewrites and from NumPy."""
    backend = backend_for("wgpu", settings.current())
    nodes = [build.placeholder(at, x.shape, DType(x.dtype.name)) for at, x in enumerate(arrays)]
    results = function(*nodes)
    for first in range(0, len(results), RESULTS_PER_KERNEL):
        program = Program.capture(nodes, results[first : first + RESULTS_PER_KERNEL])
        fused_op = FusedOp(program, ((0,),) * (len(nodes) + len(program.outputs)))
        kernel = Generated.of(fused_op, backend)
        routine = kernel.routine(
            kernel.canonicalize(kernel.default_schedules[0] | {"vector": vector})
        )
        runner = backend.load(Executable.of_routine(routine, *argument_types(fused_op)))
        for slot, array in enumerate(arrays):
            runner.bind(slot, array)
        yield from zip(map(np.asarray, runner.run()), interpret(program, arrays), strict=True)


def applied(ops):
    return lambda a, b: [a.apply(op) if op in UNARY else a.apply(op, b) for op in ops]


def assert_same(found, wanted, title):
    """Down to the sign of a zero, but any NaN will do for another."""
    bits = f"uint{8 * found.itemsize}"
    differs = (found.view(bits) != wanted.view(bits)) & ((found == found) | (wanted == wanted))
    assert not differs.any(), (title, differs.nonzero()[0][:5], found[differs], wanted[differs])


def without_subnormals(x):
    """A device may take them for zero."""
    if x.dtype not in (np.float32, np.float64):
        return x
    return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x).astype(x.dtype)


def any_bits(dtype, count, seed=0):
    noise = np.random.default_rng(seed).bytes(count * dtype.itemsize)
    return without_subnormals(np.frombuffer(noise, dtype.numpy))


def edges(dtype):
    if dtype is DType.Bool:
        return np.array([False, True])
    if dtype.is_integer:
        near = [2**power + step for power in (0, 3, 4, 5, 6, 7, 15, 31, 32, 63) for step in (-1, 0)]
        # The last two lie just past half way between two floats.
        whole = [*near, 2, 9, 2**40 + 2**16 + 1, 2**62 + 2**38 + 1]
        return np.array([sign * x % 2**64 for x in whole for sign in (1, -1)], np.uint64).astype(
            dtype.numpy
        )
    sizes = [0, 0.5, 1, 1.5, 2, 2.5, 3, 7, 10, 88.5, 89.2, 709.5, 710.2, 1000, 65519, 65520, 3e9]
    sizes += [1e-20, 3e-8, math.pi, math.pi / 2, 1e18, 3e38, 1e308, math.inf, math.nan]
    with np.errstate(over="ignore"):
        return np.array([sign * x for x in sizes for sign in (1.0, -1.0)]).astype(dtype.numpy)


def pairs(dtype, *more):
    """Every pair of edges, and then each of `more` against itself in another order."""
    left, right = (x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype)))
    more = [x.astype(dtype.numpy) for x in more]
    return np.concatenate([left, *more]), np.concatenate([right, *(x[::-1] for x in more)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_functions_are_within_a_few_ulp(native_float):
    dtype, uniform = native_float, np.random.default_rng(0).uniform(-1, 1, 1000)
    spans = (uniform * reach for reach in (1, 8, 110, 760))
    operands = pairs(dtype, any_bits(dtype, 2000), 1 + uniform / 1000, *spans)
    ops = in_order(TRANSCENDENTAL | {Op.SQRT, Op.DIV})
    for op, results in zip(ops, both_ways(applied(ops), operands), strict=True):
        found, wanted = map(without_subnormals, results)
        is_plain = np.isfinite(wanted) & (wanted != 0)
        assert_same(found[~is_plain], wanted[~is_plain], op)
        ulps = abs(found - wanted)[is_plain] / np.spacing(abs(wanted[is_plain]))
        assert ulps.max() <= ULPS.get(op, 4), op


def test_a_large_exponent_does_not_magnify_the_rounding_of_a_logarithm(native_float):
    bases = np.linspace(0.6, 1.5, 2000, dtype=native_float.numpy)
    powers = np.log(np.finfo(bases.dtype).max) / np.log(bases) * np.resize([0.97, -0.97], 2000)
    found, wanted = next(both_ways(applied([Op.POW]), [bases, powers.astype(bases.dtype)]))
    assert (abs(found - wanted) / np.spacing(wanted)).max() <= 4


def test_exact_operations_on_floats(native_float):
    ops = EXACT + in_order(COMPARISONS)
    results = both_ways(applied(ops), pairs(native_float, any_bits(native_float, 2000)))
    for op, each in zip(ops, results, strict=True):
        assert_same(*map(without_subnormals, each), op)


def test_whole_powers_are_exact():
    bases, powers = (x.ravel() for x in np.float32(np.meshgrid(np.arange(-12, 13), np.arange(7))))
    twos = np.full(200, 2, np.float32), np.arange(-100, 100, dtype=np.float32)
    operands = np.concatenate([bases, twos[0]]), np.concatenate([powers, twos[1]])
    assert_same(*next(both_ways(applied([Op.POW]), operands)), "pow")


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64])
def test_the_driver_simplifies_nothing_away(dtype):
    def tempting(a, b):
        flag = build.cast(a < b, dtype)
        return [a * 0, a + 0, a - a, a + -a, a + b - a, a + 1e30 - 1e30, a * flag, a * b + b]

    for at, each in enumerate(both_ways(tempting, pairs(dtype))):
        assert_same(*map(without_subnormals, each), at)


def assert_integers_agree(dtype):
    ops = in_order((UNARY | BINARY) - FLOAT_ONLY)
    noise = any_bits(dtype, 200)
    operands = pairs(dtype, noise, noise >> np.arange(200).astype(dtype.numpy) % 64)
    for op, each in zip(ops, both_ways(applied(ops), operands), strict=True):
        assert_same(*each, op)


def assert_casts_agree(source, targets, vector=1):
    noise = edges(source) if source is DType.Bool else any_bits(source, 500)
    values = np.concatenate([edges(source), noise])
    if source.is_half:
        values = np.arange(2**16, dtype=np.uint16).view(source.numpy)
    targets = [each for each in targets if each is not source]
    results = both_ways(lambda x: [build.cast(x, each) for each in targets], [values], vector)
    with np.errstate(all="ignore"):
        size = abs(values.astype(np.float64))
    for target, each in zip(targets, results, strict=True):
        # No meaning is given to a float that I64 cannot hold.
        has_meaning = (size < 2**63) | (not (source.is_float and target.is_integer))
        has_meaning &= (size == 0) | ~(size < np.finfo(np.float32).tiny)
        assert_same(*(x[has_meaning] for x in each), (source, target))


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_integer], ids=str)
def test_operations_on_integers(dtype):
    assert_integers_agree(dtype)


@pytest.mark.parametrize(("source", "vector"), list(zip(DType, itertools.cycle((1, 2, 4)))))
def test_casts(source, vector):
    assert_casts_agree(source, DType, vector)


@pytest.mark.parametrize("dtype", [DType.I32, DType.U32], ids=str)
def test_a_widened_integer_compares_with_constants(dtype):
    def compared(x):
        wide = build.cast(x, DType.I64)
        return [wide < 32, wide > 32, wide <= -9, wide >= 2**31, wide.equals(-1), wide < 2**40]

    for at, each in enumerate(both_ways(compared, [edges(dtype)])):
        assert_same(*each, at)


def test_i64_is_emulated_where_it_is_missing(restrict):
    restrict(without=["shader-int64"])
    assert "I64 emulated" in backend_for("wgpu", settings.current()).description
    others = DType.F32, DType.BF16, DType.I8, DType.I32, DType.U32, DType.Bool
    for dtype in WIDE_INTEGERS:
        assert_integers_agree(dtype)
        assert_casts_agree(dtype, others + WIDE_INTEGERS)
    for dtype in others:
        assert_casts_agree(dtype, WIDE_INTEGERS)


@pytest.mark.parametrize("without", ["shader-f64", "shader-int64"])
def test_emulated_f64_is_exact_down_to_subnormals(restrict, without):
    restrict(without=[without])
    assert "F64 emulated" in backend_for("wgpu", settings.current()).description
    chance = np.random.default_rng(0)
    short = chance.integers(-(2**27), 2**27, 3000) * 2.0 ** chance.integers(-28, 28, 3000)
    sizes = (chance.normal(size=1000) * each for each in (1, 1e-160, 1e-310, 1e154))
    operands = pairs(DType.F64, any_bits(DType.F64, 3000), short, *sizes)
    for op, each in zip(OPERATIONS, both_ways(applied(OPERATIONS), operands), strict=True):
        assert_same(*each, op)
    others = DType.F32, DType.I8, DType.I64, DType.U64, DType.Bool
    assert_casts_agree(DType.F64, others, vector=2)
    for dtype in others:
        assert_casts_agree(dtype, [DType.F64])
