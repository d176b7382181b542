"""Custom kernels and rules where sizes vary."""

import numpy as np
import pytest

import zyxc
from tests.sizes.exact import poison
from zyxc import Dim, ShapeError, Tape, Tensor, ZyxcWarning

ROWS, COLUMNS = Tensor.ones(4, 8), Tensor.ones(8)


def size(match, argument, axis):
    at = match.live.get((argument, axis))
    return match.inputs[argument].shape[axis] if at is None else f"(*(int *)args[{at}])"


def in_c(inputs, outputs, body, seen=None):
    """`body` runs on one thread, where the first input has `rows` of `n` elements, `step` apart."""

    def kernel(match):
        if seen is not None:
            seen.append(match.inputs[0].shape)
        names = [*enumerate(inputs.split()), *enumerate(outputs.split(), len(match.inputs))]
        return zyxc.Source(f"""
        #include <math.h>
        #include <stdlib.h>
        void kernel(void **args, int thread, int threads) {{
            float {", ".join(f"*{name} = args[{at}]" for at, name in names)};
            long rows = {size(match, 0, 0)}, n = {size(match, 0, 1)};
            long step = {match.inputs[0].shape[1]};
            if (thread == 0) {{ {body} }}
        }}""")

    return kernel


EACH = "for (long r = 0; r < rows; r++) for (long j = 0, i = r * step; j < n; j++, i++)"
SOFTMAX = """
for (long r = 0; r < rows; r++) {
    float *in = x + r * step, top = -INFINITY, sum = 0;
    for (long j = 0; j < n; j++) top = in[j] > top ? in[j] : top;
    for (long j = 0; j < n; j++) sum += expf(in[j] - top);
    for (long j = 0; j < n; j++) y[r * step + j] = expf(in[j] - top) / sum;
}"""


def softmax(body=SOFTMAX, **options):
    kernel = in_c("x", "y", body, options.pop("seen", None))
    return zyxc.register_pattern("soft", lambda x: x.softmax(-1), [ROWS], kernel, "c", **options)


def frozen(function, shape, *others, **options):
    """A name in `shape` is a Dim up to 12."""
    dims = {axis: Dim(name, max=12) for axis, name in enumerate(shape) if isinstance(name, str)}
    x = Tensor.randn(*(5 + at if at in dims else n for at, n in enumerate(shape))).dynamic(dims)
    with Tape(x, *others) as tape:
        return tape.freeze(function(x, tape), inputs=[x], **options)


def assert_right(step, function, shapes, *others):
    for shape in shapes:
        x = Tensor.randn(*shape)
        poison(step._runner)
        with Tape(x, *others) as tape:
            expected = function(x, tape)
        for found, wanted in zip(step.replay([x]), expected, strict=True):
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), 1e-4, 1e-5)


def patterns(step):
    return [kernel.pattern for kernel in step.plan.kernels if kernel.pattern]


def softmaxed(x, _):
    return [(x * 2).softmax(-1).log()]


def test_a_forced_kernel_runs_at_the_bounds_where_rows_are_independent():
    seen = []
    with softmax(force=True, seen=seen):
        step = frozen(softmaxed, ("B", "T", 8))
    assert patterns(step) == ["soft"] and set(seen) == {(144, 8)}
    assert "Pattern soft: its kernel works at the largest sizes" in step.explain()
    assert_right(step, softmaxed, [(12, 12, 8), (1, 1, 8), (3, 7, 8)])


def test_a_kernel_sees_zeros_beyond_the_live_size(monkeypatch):
    """Once the variable is set, this one leaks any other padding into its results."""
    leak = 'if (getenv("LEAK")) for (long i = 3 * n; i < rows * n; i++) y[0] += fabsf(x[i]);'
    with softmax(SOFTMAX + leak, force=True):
        step = frozen(softmaxed, ("B", 8))
    assert_right(step, softmaxed, [(12, 8)])
    monkeypatch.setenv("LEAK", "1")
    assert_right(step, softmaxed, [(3, 8), (1, 8)])


def test_a_call_and_its_gradient_run_where_zeros_add_nothing(monkeypatch):
    monkeypatch.setattr("zyxc.egraph.match.matcher.Matcher._proven", lambda *_: iter(()))
    backward = f"{EACH} {{ dx[i] = g[i] * w[j]; dw[j] = (r ? dw[j] : 0) + g[i] * x[i]; }}"
    scale = zyxc.register_pattern(
        "scale",
        lambda x, w: x * w,
        [ROWS, COLUMNS],
        in_c("x w", "y", f"{EACH} y[i] = x[i] * w[j];"),
        "c",
        backward=in_c("x w g", "dx dw", backward),
        force=True,
    )
    w = Tensor.randn(8)

    def gradients(x, tape):
        return tape.gradient(scale(x, w).sin().mean(), [x, w])

    with scale:
        step = frozen(gradients, ("B", "T", 8), w)
    assert patterns(step) == ["scale", "scale/backward"]
    assert_right(step, gradients, [(2, 12, 8), (1, 1, 8), (5, 3, 8)], w)


def test_a_kernel_that_padding_would_mislead_is_refused_with_its_line():
    with softmax(force=True), pytest.raises(ShapeError, match=r"test_custom.py:\d+.*Dim T.*live_s"):
        frozen(softmaxed, (4, "T"))
    with softmax():
        step = frozen(softmaxed, (4, "T"))
    assert "padding would change its results" in step.explain()
    assert "no match" not in step.explain()
    assert_right(step, softmaxed, [(4, 2)])


def test_a_kernel_for_one_size_is_refused_if_forced():
    with (
        softmax(force=True, when=lambda match: match.inputs[0].shape == (5, 8)),
        pytest.raises(ShapeError, match="`when`"),
    ):
        frozen(softmaxed, ("B", 8))


def test_a_kernel_that_loses_leaves_no_trace_in_the_plan():
    plain = frozen(softmaxed, ("B", 8))
    with softmax(estimate=lambda match: 1.0):
        step = frozen(softmaxed, ("B", 8))
    assert [each.source for each in step.plan.kernels] == [x.source for x in plain.plan.kernels]
    assert "Pattern soft: lost" in step.explain()


def test_a_kernel_that_asks_is_told_the_live_sizes():
    with softmax(force=True, live_sizes=True):
        step = frozen(softmaxed, ("B", "H", "T"))
    assert patterns(step) == ["soft"]
    assert "Pattern soft: its kernel is told the live sizes" in step.explain()
    assert_right(step, softmaxed, [(12, 12, 12), (1, 1, 1), (3, 2, 7)])


def test_a_kernel_that_ignores_the_live_sizes_is_rejected():
    with (
        softmax("n = step;" + SOFTMAX, force=True, live_sizes=True),
        pytest.warns(ZyxcWarning, match="rejected.*live-size"),
    ):
        step = frozen(softmaxed, (4, "T"))
    assert not patterns(step)
    assert_right(step, softmaxed, [(4, 2)])


def test_a_kernel_runs_inside_a_scan():
    def scanned(x, _):
        return [zyxc.scan(lambda h, e: ((h + e).softmax(-1), None), x[0], x)[0]]

    with softmax(force=True):
        step = frozen(scanned, (3, "B", 8))
    assert patterns(step) == ["soft"]
    assert_right(step, scanned, [(3, 2, 8)])


@pytest.mark.parametrize("live_sizes", [False, True])
def test_jit_specializes_unless_the_kernel_asks_for_live_sizes(live_sizes):
    seen, function = [], zyxc.jit(lambda x: x.softmax(-1))
    with softmax(force=True, live_sizes=live_sizes, seen=seen):
        for length in (5, 7, 9):
            x = Tensor.randn(4, length)
            np.testing.assert_allclose(function(x).numpy(), x.softmax(-1).numpy(), 1e-5)
    assert {n for _, n in seen} == ({5, 16} if live_sizes else {5, 7, 9})


def test_a_rule_that_would_read_the_padding_is_left_out():
    def as_product(x):
        return Tensor.ones(x.shape[0], x.shape[0]).tril() @ x

    def running(x, _):
        return [x.cumsum(0), x.exp() * x.sin().exp()]

    with (
        zyxc.register_rule("triangle", lambda x: x.cumsum(0), as_product, [ROWS]),
        zyxc.register_rule(
            "sum", lambda a, b: a.exp() * b.exp(), lambda a, b: (a + b).exp(), [ROWS, ROWS]
        ),
    ):
        step = frozen(running, ("B", 8))
    assert "Rule triangle: left out" in step.explain() and "sum ×" in step.explain()
    assert_right(step, running, [(3, 8)])
