"""Kernels for gradients."""

import pytest

import zyxc
from tests.custom.kernels import (
    DAWDLE,
    elementwise,
    freeze,
    normal,
    register,
    register_rms,
    rms,
    rms_backward,
    same_as_reference,
    used,
    verdict,
)
from zyxc import DType, Tensor

pytestmark = pytest.mark.filterwarnings("error::zyxc.ZyxcWarning")

BOTH = ["rms", "rms/backward"]


def gradients(f, x, w, argnums=(0, 1)):
    return zyxc.grad(lambda x, w: f(x, w).sin().sum(), argnums)(x, w)


def of(function):
    return lambda f, x, w: gradients(lambda x, w: function(f, x, w), x, w)


@pytest.mark.parametrize("argnums", [(0, 1), 0, 1])
@pytest.mark.parametrize("is_called", [False, True])
def test_it_is_offered_for_any_of_the_gradients(argnums, is_called, request):
    if is_called:
        request.getfixturevalue("without_matcher")
    with register_rms(backward=rms_backward()) as handle:
        inputs, f = normal((6, 8), (8,)), handle if is_called else rms
        frozen = same_as_reference(lambda *xs: gradients(*xs, argnums), f, rms, inputs)
    assert used(frozen) == BOTH
    assert verdict(frozen, "rms/backward").startswith(
        "won by force at F32[6, 8], F32[8], F32[6, 8]:"
    )


PLACES = {
    "residual": of(lambda f, x, w: x + f(x, w) * x),
    "constant gradient": lambda f, x, w: zyxc.value_and_grad(lambda x: f(x, w).sum())(x),
    "vmap inside": of(lambda f, x, w: zyxc.vmap(f, (0, None))(x, w)),
    "vmap outside": lambda f, x, w: zyxc.vmap(lambda m: gradients(f, m, w, 0))(x),
    "scan": of(lambda f, x, w: zyxc.scan(lambda h, row: (f(h + row, w), h), x[0], x)[0]),
}


@pytest.mark.usefixtures("without_matcher")
@pytest.mark.parametrize("place", PLACES)
def test_the_gradient_of_a_call_needs_no_match(place):
    with register_rms(backward=rms_backward()) as handle:
        frozen = same_as_reference(PLACES[place], handle, rms, normal((2, 3, 8), (8,)))
    assert used(frozen) == BOTH


@pytest.mark.parametrize("argnums", [(0, 1), 0, 1])
@pytest.mark.parametrize("is_called", [False, True])
def test_it_is_used_once_with_leading_axes_and_a_residual(argnums, is_called):
    def block(f, x, w):
        return gradients(lambda x, w: x + f(x, w).tanh(), x, w, argnums)

    with register_rms(backward=rms_backward()) as handle:
        frozen = same_as_reference(
            block, handle if is_called else rms, rms, normal((2, 3, 8), (8,))
        )
    assert used(frozen) == BOTH
    assert "places" not in frozen.explain()


def test_a_second_derivative_goes_through_the_reference():
    def second(f, x, w):
        return gradients(lambda x, w: gradients(f, x, w, 0), x, w)

    with register_rms(backward=rms_backward()) as handle:
        frozen = same_as_reference(second, handle, rms, normal((6, 8), (8,)))
    assert "rms/backward" in used(frozen)


@pytest.mark.parametrize("is_called", [False, True])
def test_gradients_may_repeat_and_outputs_may_be_several(is_called):
    def pair(a, b):
        return (a + b).sin(), (a + b) * 3

    def loss(f, a, b):
        return zyxc.grad(lambda a, b: (lambda y, z: (y * z).sum())(*f(a, b)), (0, 1))(a, b)

    def backward(match):
        return zyxc.Source("""#include <math.h>
            void kernel(void **args, int thread, int threads) {
                float **p = (float **)args;
                for (int i = thread; i < 16; i += threads)
                    p[4][i] = p[5][i] = p[2][i] * cosf(p[0][i] + p[1][i]) + 3 * p[3][i];
            }""")

    forward = elementwise("out[i] = sinf(a[i] + b[i]); other[i] = (a[i] + b[i]) * 3;")
    with register("pair", pair, forward, backward=backward, force=True) as handle:
        frozen = same_as_reference(
            loss, handle if is_called else pair, pair, normal((2, 8), (2, 8))
        )
    assert used(frozen) == ["pair", "pair/backward"]


def test_an_integer_input_has_no_gradient_and_an_unread_one_is_still_given():
    def scaled(x, counts):
        return x * counts.float() + 1

    def kernel(match):
        last, (first, shift) = len(match.inputs), (0, 1) if len(match.inputs) == 2 else (2, 0)
        return zyxc.Source(f"""void kernel(void **args, int thread, int threads) {{
            float *x = args[{first}], *y = args[{last}];
            for (int i = thread; i < 5; i += threads) y[i] = x[i] * ((int *)args[1])[i] + {shift};
        }}""")

    inputs = [*normal((5,)), Tensor.arange(5, dtype=DType.I32).realize()]
    with register("scaled", scaled, kernel, example=inputs, backward=kernel, force=True) as handle:
        for f in (handle, scaled):
            frozen = same_as_reference(lambda *xs: gradients(*xs, 0), f, scaled, inputs)
            assert used(frozen) == ["scaled", "scaled/backward"]


def test_a_wrong_gradient_is_rejected_and_the_forward_kernel_stays():
    with (
        register_rms(backward=rms_backward(scale=1.01)) as handle,
        pytest.warns(zyxc.ZyxcWarning, match="'rms/backward' was rejected .* of output 1 differ"),
    ):
        frozen = same_as_reference(gradients, handle, rms, normal((6, 8), (8,)))
    assert used(frozen) == ["rms"]


def test_it_competes_on_its_own():
    with register_rms(backward=rms_backward(DAWDLE), force=False) as handle:
        frozen = same_as_reference(gradients, handle, rms, normal((6, 8), (8,)), tune=0.001)
    assert verdict(frozen, "rms/backward").startswith("lost")
    assert "rms/backward" not in used(frozen)


@pytest.mark.slow
def test_it_shares_the_options_of_the_forward_kernel():
    def when(match):
        (x, _), (y,) = match.inputs, match.outputs
        return x.shape == y.shape == (6, 8)

    def frozen(rows, **options):
        return freeze(lambda x, w: gradients(handle, x, w), normal((rows, 8), (8,)), **options)

    with register_rms(backward=rms_backward(), when=when, space={"tile": [4]}) as handle:
        assert handle.names == tuple(BOTH)
        assert [k.schedule for k in frozen(6).plan.kernels if k.pattern] == [{"tile": 4}] * 2
        assert verdict(frozen(5), "rms/backward").startswith("refused by `when`")
        assert used(frozen(6, disable=["rms"])) == []
        assert used(frozen(6, disable=["rms/backward"])) == ["rms"]
    assert "Pattern rms" not in frozen(6).explain()


def test_what_cannot_be_a_backward_kernel_is_refused_and_leaves_nothing_registered():
    with pytest.raises(TypeError, match="a function as `backward`, got str"):
        register_rms(backward="text")
    with pytest.raises(zyxc.DTypeError, match=r"has no gradient.*leave out `backward`"):
        register("rms", lambda a, b: a < b, backward=rms_backward())
    with (
        register_rms(backward=lambda match: 1 / 0) as handle,
        pytest.raises(zyxc.ZyxcError, match="`backward` callback of pattern 'rms/backward'"),
    ):
        freeze(lambda x, w: gradients(handle, x, w), normal((6, 8), (8,)))
