"""Kernels that approximate on purpose."""

import math

import pytest

import zyxc
from tests.custom.kernels import SWIGLU, elementwise, normal, register, swiglu, used, verdict

pytestmark = pytest.mark.filterwarnings("error::zyxc.ZyxcWarning")


def frozen_with(kernel, tolerance, reference=swiglu, shapes=((16, 64), (16, 64))):
    inputs = normal(*shapes)
    with (
        register(reference=reference, kernel=kernel, force=True, tolerance=tolerance),
        zyxc.Tape(inputs) as tape,
    ):
        return tape.freeze([reference(*inputs)])


def test_a_verdict_holds_only_for_its_tolerance():
    kernel = elementwise(f"{SWIGLU} out[i] *= 1.005f;")
    for _ in range(2):  # The second time, each plan is a stored one.
        admitted = frozen_with(kernel, (1e-2, 1e-6))
        assert used(admitted) == ["swiglu"]
        assert "with tolerance rtol=0.01, atol=1e-06:" in verdict(admitted)
        for tolerance, message in ((None, "differ;"), ((1e-3, 0), "by more than the tolerance")):
            with pytest.warns(zyxc.ZyxcWarning, match=message):
                assert not used(frozen_with(kernel, tolerance))


def test_an_absolute_tolerance_admits_an_error_at_zero():
    kernel = elementwise(f"{SWIGLU} out[i] += 1e-3f;")
    assert used(frozen_with(kernel, (0, 2e-3))) == ["swiglu"]
    with pytest.warns(zyxc.ZyxcWarning, match="wrong values"):
        assert not used(frozen_with(kernel, (0.1, 0)))


def test_a_bf16_product_passes_at_every_scale_of_input():
    def product(match):
        return zyxc.Source("""
            static float narrow(float x) {
                union { float f; unsigned u; } v = {x};
                v.u = (v.u + 0x7fff + (v.u >> 16 & 1)) & 0xffff0000;
                return v.f;
            }
            void kernel(void **args, int thread, int threads) {
                float *a = args[0], *b = args[1], *y = args[2];
                for (int at = thread; at < 32 * 32; at += threads) {
                    y[at] = 0;
                    for (int k = 0; k < 256; k++)
                        y[at] += narrow(a[at / 32 * 256 + k]) * narrow(b[at % 32 * 256 + k]);
                }
            }""")

    frozen = frozen_with(product, (1e-2, 0), lambda a, b: a @ b.T, [(32, 256)] * 2)
    assert used(frozen) == ["swiglu"]


def test_a_tolerance_does_not_excuse_a_lost_nan():
    kernel = elementwise(f"{SWIGLU} if (isnan(out[i])) out[i] = 0;")
    with pytest.warns(zyxc.ZyxcWarning, match="on special inputs"):
        assert not used(frozen_with(kernel, (0.5, 1e3)))


@pytest.mark.parametrize(
    ("tolerance", "error"),
    [
        *((each, TypeError) for each in (1e-3, (1e-3,), ("a", 0), (True, 0), (None, 0))),
        *((each, ValueError) for each in ((-1e-3, 0), (1, 0), (0, math.inf), (math.nan, 0))),
    ],
)
def test_a_tolerance_is_validated(tolerance, error):
    with pytest.raises(error, match=r"the tolerance of pattern 'swiglu' is .*; give"):
        register(tolerance=tolerance)
