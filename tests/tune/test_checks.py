"""A wrong kernel is always rejected, and a right one never."""

import re

import numpy as np
import pytest

from tests.tune.kernels import COUNT, DOUBLE, NEVER, Written, fused_op_of, inputs
from zyxc import DType
from zyxc.graph import build
from zyxc.graph.ops import Op
from zyxc.tune.measure import trials
from zyxc.tune.tunable import Generated
from zyxc.tune.verify import samples
from zyxc.tune.verify.checker import Checker
from zyxc.tune.verify.error_bounds import error_bounds
from zyxc.tune.verify.oracle import Example, examples_for

WRONG = {
    "nothing": ("", "100 of the 100 elements of output 0 were not written"),
    "no last element": (DOUBLE.replace("100", "99"), "1 of the 100 elements"),
    "slightly off": (DOUBLE + "out[7] *= 1.001f;", "gave wrong values.*at \\[7\\]"),
    "adds to its output": (DOUBLE.replace("] =", "] +="), "gave wrong values"),
    "reads past its input": (DOUBLE + "out[99] += 0 * in[100];", "gave wrong values"),
    "right only once": ("static int runs; if (runs++) return;" + DOUBLE, "not written"),
    "past the end": (DOUBLE.replace("100", "101"), "wrote outside its outputs.*after its end"),
    "before the start": (DOUBLE + "out[-200] = 0;", "wrote outside its outputs.*before its start"),
    "into its input": (DOUBLE + "in[3] = 0;", "wrote into its inputs: input 0"),
    "crash": ("*(volatile int *)0 = 1;", "crashed: Segmentation fault"),
    "exit": ("exit(3);", "crashed: exit status 3"),
    "syntax": ("this is no C", "did not compile"),
    "missing function": ("void missing(void); missing();", "did not compile.*missing"),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_is_rejected_and_the_next_one_runs(tuner, fault):
    body, reason = WRONG[fault]
    wrong, right = Written(body), Written(f'{DOUBLE} printf("{fault}");')
    tuner.measure([wrong, right], NEVER)
    assert re.search(reason, tuner.rejection(wrong), re.DOTALL)
    assert tuner.best(wrong) is None and tuner.is_rejected(wrong, {"body": 0})
    assert tuner.best(right).seconds > 0 and tuner.rejection(right) is None


def test_a_kernel_that_hangs_is_rejected(tuner, monkeypatch):
    monkeypatch.setattr(trials, "HANG_SECONDS", 0.3)
    kernel = Written("for (volatile int always = 1; always;) {}")
    tuner.measure([kernel], NEVER)
    assert tuner.rejection(kernel).startswith("hung")


@pytest.mark.parametrize("dtype", DType)
def test_an_unwritten_element_shows_in_every_dtype(tuner, dtype):
    (x,) = inputs((1, COUNT), dtype=dtype)
    fused_op = fused_op_of([x], [build.reshape(x, (COUNT,))])
    copies = [f"memcpy(out, in, {count * dtype.itemsize});" for count in (0, COUNT - 1, COUNT)]
    kernel = Written(*copies, fused_op=fused_op, default_schedules=3)
    tuner.measure([kernel], NEVER)
    assert tuner.best(kernel).schedule == {"body": 2} and tuner.trials == 3


@pytest.mark.parametrize("value", [0xFF, 0x5A])
def test_an_output_may_equal_the_poison(tuner, value):
    (x,) = inputs((COUNT,), dtype=DType.U8)
    fused_op = fused_op_of([x], [x * 0 + value])
    kernel = Written("", f"memset(out, {value}, {COUNT});", fused_op=fused_op, default_schedules=2)
    tuner.measure([kernel], NEVER)
    assert tuner.best(kernel).schedule == {"body": 1}


def softmax(x):
    lifted = (x - build.spread(build.reduce(x, Op.MAX, [1]), [1], x.shape)).apply(Op.EXP)
    return lifted / build.spread(build.reduce(lifted, Op.ADD, [1]), [1], x.shape)


def test_the_strict_check_finds_what_small_values_hide(tuner):
    (x,) = inputs((10, 10))
    row = """for (int row = 0; row < 10; row++, in += 10, out += 10) {
        float top = in[0], sum = 0;
        for (int i = 0; i < 10; i++) top = fmaxf(top, in[i]);
        for (int i = 0; i < 10; i++) sum += out[i] = expf(in[i] - SHIFT);
        for (int i = 0; i < 10; i++) out[i] *= 1 / sum;
    }"""
    fused_op = fused_op_of([x], [softmax(x)])
    stable, unstable = (Written(row.replace("SHIFT", by), fused_op=fused_op) for by in ("top", "0"))
    drops_nan = Written(DOUBLE.replace("2 * in[i]", "in[i] == in[i] ? 2 * in[i] : 0"))
    for kernel in (stable, unstable, drops_nan):
        kernel.is_strict = True
    tuner.measure([stable, unstable, drops_nan], NEVER)
    assert tuner.best(stable)
    assert "on large inputs" in tuner.rejection(unstable)
    assert "on special inputs" in tuner.rejection(drops_nan)


def rows(x):
    return build.reduce(x, Op.ADD, [1])


def product(a, b):
    return build.contract(a, "mk", b, "nk", "mn")


def centred(x):
    return x - build.spread(rows(x) / x.shape[1], [1], x.shape)


def indices(x):
    return build.cast(x.apply(Op.ABS) * 9, DType.I32)


def widened(x):
    """Halves are added up in F32, and a scatter ends its kernel."""
    return build.cast(x, x.dtype.accumulator)


FRAGMENTS = {
    "sign of a sum": lambda a, b: build.where(rows(a * b / 3) > 0, rows(a), -rows(b)),
    "equal to the largest": lambda a, b: a.apply(Op.TANH).equals(
        build.spread(build.reduce(a.apply(Op.TANH), Op.MAX, [1]), [1], a.shape)
    ),
    "exp of a product": lambda a, b: product(a, b).apply(Op.EXP),
    "product of functions": lambda a, b: product(a.apply(Op.SIN), b / 3),
    "logarithm and root": lambda a, b: a.apply(Op.LOG) / b.apply(Op.SQRT),
    "acosh": lambda a, b: a.apply(Op.ACOSH) + b,
    "cancellation": lambda a, b: rows(centred(a.apply(Op.EXP))),
    "over a cancellation": lambda a, b: 1 / rows(centred(a.apply(Op.EXP))),
    "floor of a function": lambda a, b: (a.apply(Op.EXP).apply(Op.LOG) * 8).apply(Op.FLOOR),
    "to an integer": lambda a, b: build.cast(rows(a / 3) * 24, DType.I32),
    "long product": lambda a, b: build.reduce(a * 2.5, Op.MUL, [1]),
    "softmax": lambda a, b: softmax(a * 30),
    "running sum": lambda a, b: build.scan(a / 3, Op.ADD, 1),
    "gather": lambda a, b: build.gather(a.apply(Op.EXP), indices(b), 1),
    "scatter": lambda a, b: build.scatter(widened(a), indices(b), widened(b / 3), 1, Op.ADD),
}


@pytest.mark.parametrize("dtype", [DType.F32, DType.F16, DType.BF16, DType.F64])
def test_right_kernels_pass_even_the_strict_check(tuner, device, dtype):
    a, b = given = inputs((24, 301), (24, 301), dtype=dtype)
    kernels = {n: Generated.of(fused_op_of(given, [f(a, b)]), device) for n, f in FRAGMENTS.items()}
    for kernel in kernels.values():
        kernel.is_strict = True
    tuner.measure(list(kernels.values()), NEVER)
    rejections = {name: tuner.rejection(k) for name, k in kernels.items() if not tuner.best(k)}
    assert not rejections and tuner.trials == len(kernels)


def test_examples_that_are_too_large_to_keep_are_made_for_each_check(device, monkeypatch):
    monkeypatch.setattr("zyxc.tune.verify.checker._EXAMPLE_BYTES", 0)
    (x,) = inputs((10, 10))
    kernel = Generated.of(fused_op_of([x], [softmax(x)]), device)
    runner = device.load(trials._executable(kernel, kernel.default_schedules[0]))
    checker = Checker(kernel.fused_op, is_strict=True)
    checker.bind(runner)
    for _ in range(2):
        checker.check(runner, limit=0)
        assert [each.name for each in checker._examples if "inputs" in vars(each)] == ["small"]


def test_layouts_and_mixed_dtypes(tuner, device):
    table = build.placeholder(0, (3, 50, 7), DType.F32)
    ids, mask = (
        build.placeholder(1 + at, (3, 5, 7), t) for at, t in enumerate([DType.I64, DType.Bool])
    )
    picked = build.where(mask, build.gather(table, ids, 1), 0.0)
    layouts = ((2, 0, 1), (1, 2, 0), (0, 1, 2), (1, 2, 0))
    kernel = Generated.of(fused_op_of([table, ids, mask], [picked], layouts), device)
    tuner.measure([kernel], NEVER)
    assert tuner.best(kernel)
    drawn = samples.inputs_for(kernel.fused_op.program, samples.DYADIC["small"])[1]
    assert drawn.min() >= 0 and 40 < drawn.max() < 50


@pytest.mark.parametrize("name", ["logarithm and root", "acosh"])
def test_inputs_suit_the_domain(name):
    given = inputs((8, 8), (8, 8))
    (example,) = examples_for(
        fused_op_of(given, [FRAGMENTS[name](*given)]).program, is_strict=False
    )
    assert np.isfinite(example.expected[0]).all()


def test_a_long_sum_is_held_to_its_last_term():
    (x,) = inputs((2, 200_000))
    example = Example(fused_op_of([x], [rows(x)]).program, "small", samples.DYADIC["small"])
    assert example.mismatch([example.inputs[0].sum(axis=1)]) is None
    assert example.mismatch([example.inputs[0][:, :-1].sum(axis=1)])


def test_only_signs_that_rounding_could_change_are_left_open():
    (x,) = inputs((3, 2))
    program = fused_op_of([x], [rows(x / 3) > 0, rows(x) > 0]).program
    rounded, exact = error_bounds(program, [np.array([[1, 2], [1, -1], [1, -2]], np.float32)])
    assert rounded.tolist() == [0, np.inf, 0] and exact.tolist() == [0, 0, 0]
