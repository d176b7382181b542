"""What the user is told when a pattern does not match."""

import inspect
import subprocess
import sys

import pytest

from tests.custom.kernels import freeze, normal, register, swiglu, verdict
from tests.egraph.layers import mean, rms
from zyxc import ZyxcWarning
from zyxc.custom.tracing import pattern_of
from zyxc.egraph.match.nearest import nearest

pytestmark = pytest.mark.filterwarnings("error::zyxc.ZyxcWarning")

EXAMPLE = normal((6, 6), (6,))


def summed(x, w):
    x = x.tanh() + 1
    scale = ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()
    return (x * scale * w).exp()


def test_explain_names_the_line_and_the_difference():
    line = inspect.getsourcelines(summed)[1] + 2
    with register("rms", rms, example=EXAMPLE):
        plans = [freeze(summed, EXAMPLE, tune=0) for _ in range(2)]
    assert {verdict(each, "rms") for each in plans} == {
        f"no match; nearest at test_misses.py:{line}, "
        "where the program has `sum` and the reference has `mean`"
    }


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            lambda x, w: w * x / (mean(x * x) + 1e-5).sqrt(),
            "the program has `add` with 1e-05 and the reference has `add` with 1e-06",
        ),
        (
            lambda x, w: x * ((x * x).mean(0, True) + 1e-6).rsqrt() * w,
            "the program has `mean` over dim -2 and the reference has `mean` over dim -1",
        ),
        (
            lambda x, w: x * mean(x * x).rsqrt() * w,
            "the reference has `add` with 1e-06 and the program does not",
        ),
        (
            lambda x, w: x * (mean(x * x).abs() + 1e-6).rsqrt() * w,
            "the program has `abs` and the reference does not",
        ),
        (lambda x, w: rms(x.double(), w.double()), "the program has F64 and the reference has F32"),
        (lambda x, w: rms(x, w[:, None]), "the same ops have other operands, axes or broadcasts"),
    ],
)
def test_differences(function, expected):
    reference, program = (pattern_of("f", each, EXAMPLE).program for each in (rms, function))
    assert nearest(reference, program).difference.startswith(expected)


def test_an_unlike_program_has_no_nearest_place():
    with register("rms", rms, example=EXAMPLE):
        assert verdict(freeze(lambda x, w: x.sin() + w, EXAMPLE, tune=0), "rms") == "no match"


def test_a_forced_pattern_warns_once_where_it_nearly_matches():
    with register("rms", rms, example=EXAMPLE, force=True):
        with pytest.warns(ZyxcWarning, match="'rms' is forced but has not matched: nearest at"):
            freeze(summed, EXAMPLE, tune=0)
        freeze(summed, EXAMPLE, tune=0)


@pytest.mark.slow
def test_other_graphs_do_not_warn_unless_none_matches():
    with register(force=True):
        for function in (lambda a, b: a.sin(), swiglu, lambda a, b: a.sigmoid() * b):
            freeze(function, normal((6, 6), (6, 6)), tune=0)
    handle = register(force=True)
    freeze(lambda a, b: a.sin(), normal((6, 6), (6, 6)), tune=0)
    with pytest.warns(ZyxcWarning, match="'swiglu' was forced but never matched"):
        handle.remove()


@pytest.mark.slow
def test_a_forced_pattern_that_is_never_removed_warns_at_exit():
    program = """if True:
        import zyxc
        x = zyxc.Tensor.ones(4)
        zyxc.register_pattern("mine", lambda x: x.exp(), [x], print, force=True)
        with zyxc.Tape(x) as tape:
            tape.freeze([x + 1], tune=0)
    """
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert "ZyxcWarning: pattern 'mine' was forced but never matched" in done.stderr
