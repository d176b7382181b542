"""Kernels and rules that are right on ordinary values alone are rejected, and sound ones not."""

import numpy as np
import pytest

import zyxc
from tests.custom.kernels import freeze, normal, register, swiglu, used
from zyxc import DType, Tensor
from zyxc.custom import callback_kernel
from zyxc.custom.tracing import pattern_of
from zyxc.tune.verify.oracle import edge_examples

C_TYPES = {DType.F32: "float", DType.I32: "int", DType.I64: "long long"}


def by_rows(body):
    """A kernel that runs `body` for each row x (and w) of n elements, and its results y."""

    def kernel(match):
        (rows, n), (result,) = match.inputs[0].shape, match.outputs
        given, made, last = C_TYPES[match.inputs[0].dtype], C_TYPES[result.dtype], len(match.inputs)
        return zyxc.Source(f"""
            #include <math.h>
            #define EACH for (long i = 0; i < n; i++)
            void kernel(void **args, int thread, int threads) {{
                for (long row = thread, n = {n}; row < {rows}; row += threads) {{
                    {given} *x = ({given} *)args[0] + row * n;
                    {given} *w = ({given} *)args[{last - 1}] + row * n;
                    {made} *y = ({made} *)args[{last}] + row * {n if result.shape[1:] else 1};
                    {body}
                }}
            }}""")

    return kernel


def layer_norm(x):
    return x.layer_norm(x.shape[-1:])


def softmax_of_product(x, w):
    return (x * w / 8).softmax(1)


def naive_softmax(x):
    return x.exp() / x.exp().sum(1, keepdim=True)


def softmax(x):
    return x.softmax(1)


def total(x):
    return x.sum(1)


def normed(statistics, denominator="sqrtf(v + 1e-5f)"):
    return f"float m = 0, v = 0; {statistics} EACH y[i] = (x[i] - m) / {denominator};"


def shifted(start, score="x[i]"):
    return f"""float top = {start}, sum = 0;
        EACH top = fmaxf(top, {score});
        EACH sum += y[i] = expf({score} - top);
        EACH y[i] /= sum;"""


TWO_PASSES = "EACH m += x[i]; m /= n; EACH v += (x[i] - m) * (x[i] - m); v /= n;"
WELFORD = "EACH { float d = x[i] - m; m += d / (i + 1); v += d * (x[i] - m); } v /= n;"
ONE_PASS = "EACH { m += x[i]; v += x[i] * x[i]; } m /= n; v = v / n - m * m;"
# Exact sums, so that only the last subtraction is at fault.
ONE_WIDE_PASS = """double s = 0, q = 0; EACH { s += x[i]; q += (double)x[i] * x[i]; }
    m = s / n; v = (float)(q / n) - m * m;"""
PRODUCT = "x[i] * w[i] / 8"


def frozen_with(reference, body, length, dtype=DType.F32):
    shapes = [(24, length)] * reference.__code__.co_argcount
    inputs = [(x * 2).to(dtype).realize() for x in normal(*shapes)]
    with register("mine", reference, by_rows(body), example=inputs, force=True):
        return freeze(reference, inputs, tune=0, device="c")


@pytest.mark.parametrize(
    ("reference", "body", "length", "dtype", "sample"),
    [
        *((layer_norm, normed(ONE_PASS), n, DType.F32, "offset") for n in (32, 768, 16384)),
        *((layer_norm, normed(ONE_WIDE_PASS), n, DType.F32, "offset") for n in (32, 1024)),
        (layer_norm, normed(TWO_PASSES, "sqrtf(v)"), 1024, DType.F32, "all-zero"),
        (layer_norm, normed(TWO_PASSES, "sqrtf(v + 1e-6f)"), 1024, DType.F32, "tiny"),
        (softmax, shifted("0"), 64, DType.F32, "all-negative"),
        (total, "int s = 0; EACH s += x[i]; *y = s;", 64, DType.I64, "wide-integer"),
        (total, "double s = 0; EACH s += x[i]; *y = s;", 64, DType.I64, "wide-integer"),
        (total, "int s = 0; EACH s += x[i]; *y = s;", 64, DType.I32, "wide-integer"),
        (
            softmax_of_product,
            shifted("0", PRODUCT).replace("/= sum", "/= sum + 1e-12f"),
            64,
            DType.F32,
            r"all-negative \(input 0\) and positive",
        ),
    ],
    ids=lambda value: "" if ";" in str(value) else None,
)
def test_a_kernel_with_a_shortcut_is_rejected(reference, body, length, dtype, sample):
    with pytest.warns(zyxc.ZyxcWarning, match=f"gave wrong values: on {sample}"):
        assert not used(frozen_with(reference, body, length, dtype))


@pytest.mark.parametrize(
    ("reference", "body", "length", "dtype"),
    [
        *((layer_norm, normed(TWO_PASSES), n, DType.F32) for n in (3, 768, 16384)),
        *((layer_norm, normed(WELFORD), n, DType.F32) for n in (768, 16384)),
        (softmax, shifted("-INFINITY"), 64, DType.F32),
        (softmax_of_product, shifted("-INFINITY", PRODUCT), 64, DType.F32),
        (total, "long long s = 0; EACH s += x[i]; *y = s;", 64, DType.I64),
        (  # The reference divides 0 by 0 on a row of zeros.
            lambda x: x / x.abs().sum(1, keepdim=True),
            "float s = 0; EACH s += fabsf(x[i]); EACH y[i] = s ? x[i] / s : 0;",
            64,
            DType.F32,
        ),
    ],
    ids=lambda value: "" if ";" in str(value) else None,
)
def test_a_sound_kernel_is_accepted(reference, body, length, dtype):
    assert used(frozen_with(reference, body, length, dtype)) == ["mine"]


def test_a_verdict_holds_only_for_the_check_that_gave_it(monkeypatch):
    def trials(shape):
        """Another plan each time, with the same kernel in it."""
        function = lambda a, b, c: (swiglu(a, b), c + 1)  # noqa: E731
        return freeze(function, normal((7, 9), (7, 9), shape), tune=0).plan.trials

    with register(force=True):
        assert (trials(2), trials(3)) == (1, 0)
        monkeypatch.setattr(callback_kernel, "check_digest", lambda: "a stronger check")
        assert trials(4) == 1


def test_rows_of_zeros_leave_the_tolerance_of_other_rows_as_it_is():
    program = pattern_of("tanh", Tensor.tanh, [Tensor.ones(30, 64)]).program
    (example,) = [each for each in edge_examples(program) if each.name == "zero-row"]
    (exact,) = example.expected
    assert (exact == 0).all(axis=1).sum() == 10
    assert example.mismatch([exact + np.float32(2e-7) * (exact != 0)]) is None
    assert example.mismatch([exact + np.float32(1e-5) * (exact == 0)])


def unshifted_softmax(x):
    lifted = (x - x.amax(1, keepdim=True).relu()).exp()
    return lifted / lifted.sum(1, keepdim=True)


FLOATS, TABLE = Tensor.ones(4, 64), Tensor.ones(5, 3)
IDS = Tensor.zeros(40, dtype=DType.I64)


@pytest.mark.parametrize(
    ("lhs", "rhs", "example", "sample"),
    [
        (
            lambda x: x.var(1, correction=0),
            lambda x: (x * x).mean(1) - x.mean(1) ** 2,
            FLOATS,
            "offset",
        ),
        (lambda x: x.normalize(), lambda x: x / x.norm(dim=1, keepdim=True), FLOATS, "all-zero"),
        (softmax, unshifted_softmax, FLOATS, "all-negative"),
        (softmax, naive_softmax, FLOATS, "offset"),
        (lambda x: x.expm1(), lambda x: x.exp() - 1, FLOATS, "tiny"),
        (total, lambda x: x.int().sum(1), FLOATS.long(), "wide-integer"),
        (lambda i: i.one_hot(50), lambda i: i.clamp(max=20).one_hot(50), IDS, "small"),
    ],
)
def test_a_rule_with_a_shortcut_is_refused(lhs, rhs, example, sample):
    with pytest.raises(ValueError, match=f"disagree at its example: on {sample}"):
        zyxc.register_rule("shortcut", lhs, rhs, [example])


@pytest.mark.parametrize(
    ("lhs", "rhs", "example"),
    [
        (naive_softmax, softmax, [FLOATS]),
        (lambda x: (x * x).mean(1) - x.mean(1) ** 2, lambda x: x.var(1, correction=0), [FLOATS]),
        (lambda i, t: i.one_hot(len(t)).float() @ t, lambda i, t: t[i], [IDS, TABLE]),
        (lambda i, t: (i + 2).one_hot(len(t)).float() @ t, lambda i, t: t[i + 2], [IDS, TABLE]),
        (lambda i, t: i.embedding(t) * 2, lambda i, t: (t * 2).index_select(0, i), [IDS, TABLE]),
        (
            lambda i, x: x.cross_entropy(i, reduction="none"),
            lambda i, x: -x.log_softmax(1).gather(1, i[:, None])[:, 0],
            [IDS, Tensor.ones(40, 3)],
        ),
        (lambda a, b: a - a // b * b, lambda a, b: a % b, [IDS, IDS]),
    ],
)
def test_a_sound_rule_is_accepted(lhs, rhs, example):
    with zyxc.register_rule("sound", lhs, rhs, example) as rule:
        assert rule.names == ("sound",)


def test_a_rule_with_one_hot_gives_the_right_values():
    def lookup(ids, table):
        return ids.one_hot(5).float() @ table

    ids, (table,) = Tensor([4, 0, 2]), normal((5, 3))
    with zyxc.register_rule("lookup", lookup, lambda i, t: t[i], [ids, table]):
        (rows,) = freeze(lookup, [ids, table]).replay([ids, table])
    np.testing.assert_array_equal(rows.numpy(), table.numpy()[[4, 0, 2]])
