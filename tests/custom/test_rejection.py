import numpy as np
import pytest

import zyxc
from tests.custom.kernels import (
    SWIGLU,
    elementwise,
    freeze,
    normal,
    register,
    swiglu,
    used,
    verdict,
)
from zyxc.tune.measure import trials

FAULTS = {
    "bad syntax": (elementwise("out[i] = ;"), "did not compile"),
    "no entry point": (lambda match: zyxc.Source("int other;"), "did not compile"),
    "not a library": (lambda match: zyxc.Binary(b"text", "kernel"), "did not compile"),
    "does nothing": (elementwise(""), "gave wrong values"),
    "skips the last element": (elementwise(f"if (i < n - 1) {SWIGLU}"), "gave wrong values"),
    "another formula": (elementwise("out[i] = a[i] * b[i];"), "gave wrong values"),
    "hides NaN": (elementwise(f"{SWIGLU} if (isnan(out[i])) out[i] = 0;"), "gave wrong values"),
    "overruns": (elementwise(SWIGLU, "out[n] = 1;"), "wrote outside its outputs"),
    "changes an input": (elementwise(f"{SWIGLU} b[i] = 7;"), "wrote into its inputs"),
    "segfault": (elementwise(SWIGLU, "*(volatile int *)0 = 1;"), "crashed"),
    "exits": (elementwise(SWIGLU, "void exit(int); exit(0);"), "crashed"),
    "endless loop": (elementwise(SWIGLU, "for (volatile int on = 1; on;);"), "hung"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_kernel_is_rejected_even_if_forced(fault, monkeypatch):
    kernel, reason = FAULTS[fault]
    if reason == "hung":
        monkeypatch.setattr(trials, "HANG_SECONDS", 0.3)
    inputs = normal((6, 16), (6, 16))
    with register(kernel=kernel, force=True):
        for expected_trials in (1, 0):  # The second plan is the stored one.
            with pytest.warns(zyxc.ZyxcWarning, match=f"'swiglu' was rejected .*: it {reason}"):
                frozen = freeze(swiglu, inputs, tune=0)
            assert frozen.plan.trials == expected_trials
            assert not used(frozen)
            assert verdict(frozen).startswith(f"rejected at F32[6, 16], F32[6, 16]: it {reason}")


def test_a_kernel_that_would_win_by_doing_nothing_is_rejected():
    with register(kernel=elementwise("")), pytest.warns(zyxc.ZyxcWarning, match="not written"):
        assert not used(freeze(swiglu, normal((64, 64), (64, 64)), tune=0.001))


def test_a_kernel_is_checked_at_each_shape():
    def both(a, b, c, d):
        return swiglu(a, b), swiglu(c, d)

    whole_vectors = elementwise(f"if (i < n / 8 * 8) {SWIGLU}")
    with (
        register(kernel=whole_vectors, force=True),
        pytest.warns(zyxc.ZyxcWarning, match=r"rejected at F32\[3, 3\]"),
    ):
        frozen = freeze(both, normal((2, 8), (2, 8), (3, 3), (3, 3)))
    assert [kernel.name for kernel in frozen.plan.kernels if kernel.pattern] == ["swiglu F32[2, 8]"]


def test_an_index_out_of_range_raises_before_the_kernel_sees_it():
    def lookup(match):
        return zyxc.Source("""void kernel(void **args, int thread, int threads) {
            float *table = args[0], *out = args[2];
            long long *ids = args[1];
            for (int i = thread; i < 3; i += threads) out[i] = table[ids[i]];
        }""")

    table, ids = zyxc.Tensor([1.0, 2.0, 3.0, 4.0]), zyxc.Tensor([0, 3, 1])
    with register("lookup", lambda t, i: t.gather(0, i), lookup, example=[table, ids], force=True):
        frozen = freeze(lambda t, i: t.gather(0, i), [table, ids])
    assert used(frozen) == ["lookup"]
    with pytest.raises(IndexError):
        frozen.replay([table, np.array([0, 1 << 44, 1])])


@pytest.mark.parametrize("callback", ["kernel", "when", "estimate"])
def test_an_error_in_a_callback_names_the_pattern(callback):
    with (
        register("faulty", **{callback: lambda match: 1 / 0}),
        pytest.raises(zyxc.ZyxcError, match=f"`{callback}` callback of pattern 'faulty'") as caught,
    ):
        freeze(swiglu, normal((2, 2), (2, 2)))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda match: "void kernel() {}", "returned str"),
        (lambda match: zyxc.Source(b"bytes"), "as a str"),
        (lambda match: zyxc.Source("", scratch=-1), "scratch is -1"),
        (lambda match: zyxc.Source("", groups=(1,), threads=(32,)), "on a GPU"),
        (lambda match: zyxc.Binary("no-such-file.so", "kernel"), "no-such-file.so"),
    ],
)
def test_what_is_no_kernel_is_refused(kernel, message):
    with register(kernel=kernel), pytest.raises(zyxc.ZyxcError, match=f"'swiglu'.*{message}"):
        freeze(swiglu, normal((2, 2), (2, 2)))
