"""Calling the handle that `register_pattern` returns."""

import numpy as np
import pytest

import zyxc
from tests.custom.kernels import (
    DAWDLE,
    SWIGLU,
    elementwise,
    freeze,
    normal,
    register,
    register_rms,
    rms,
    rms_forward,
    same_as_reference,
    swiglu,
    used,
    verdict,
)
from zyxc import Tensor
from zyxc.graph.program import Program
from zyxc.plan.subprograms.loops import bodies_of
from zyxc.tensor.handle import node_of

pytestmark = [
    pytest.mark.filterwarnings("error::zyxc.ZyxcWarning"),
    pytest.mark.usefixtures("without_matcher"),
]

# Within the tolerance, and so a sign that the kernel ran.
MARKED = elementwise(f"{SWIGLU} out[i] *= 1.01f;")


def scanned(f, x, w):
    return zyxc.scan(lambda h, row: (f(h + row, w), h), x[0], x)


PLACES = {
    "plain": ((6, 8), lambda f, x, w: f(x + 1, w).sum(0)),
    "no leading axis": ((8,), lambda f, x, w: f(x, w)),
    "three leading axes": ((1, 2, 3, 8), lambda f, x, w: f(x, w)),
    "transposed": ((3, 2, 8), lambda f, x, w: f(x.transpose(0, 1), w).exp()),
    "simplified away": ((6, 8), lambda f, x, w: f(x, Tensor.ones(8)) + w),
    "one row read": ((6, 8), lambda f, x, w: f(x, w)[-1]),
    "called twice": ((6, 8), lambda f, x, w: f(x, w) * f(x, w) + rms(x, w)),
    "vmap of rows": ((6, 8), lambda f, x, w: zyxc.vmap(f, (0, None))(x, w)),
    "vmap of matrices": ((2, 3, 8), lambda f, x, w: zyxc.vmap(lambda m: f(m, w), 1)(x)),
    "vmap of vmap": ((2, 3, 8), lambda f, x, w: zyxc.vmap(zyxc.vmap(lambda r: f(r, w)))(x)),
    "grad": ((6, 8), lambda f, x, w: zyxc.grad(lambda x: f(x, w).sin().sum())(x)),
    "jvp": ((6, 8), lambda f, x, w: zyxc.jvp(lambda x: f(x, w), (x,), (x.cos(),))),
    "scan": ((3, 6, 8), scanned),
    "cond": ((6, 8), lambda f, x, w: zyxc.cond(w[0] < 9, lambda: f(x, w), lambda: x)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_call_needs_no_match(place):
    shape, function = PLACES[place]
    with register_rms() as handle:
        frozen = same_as_reference(function, handle, rms, normal(shape, (8,)))
    assert used(frozen) == ["rms"]


def test_a_forced_kernel_runs_eagerly_on_a_tape_and_under_jit():
    a, b = normal((2, 3, 8), (2, 3, 8))
    exact = swiglu(a, b).numpy()
    with register(kernel=MARKED, force=True, tolerance=(0.02, 0)) as handle:
        results = [handle(a, b).numpy(), zyxc.jit(lambda a, b: handle(a, b))(a, b).numpy()]
        for rate in (2.0, 4.0, 8.0):  # A constant that varies becomes an input.
            with zyxc.Tape() as tape:
                results.append(tape.realize([handle(a, b) * rate])[0].numpy() / rate)
    for result in results:
        np.testing.assert_allclose(result, 1.01 * exact, rtol=1e-5)
    np.testing.assert_allclose(handle(a, b).numpy(), exact, rtol=1e-5)


def test_a_called_kernel_still_competes():
    with register_rms(rms_forward(DAWDLE), force=False) as handle:
        frozen = freeze(handle, normal((6, 8), (8,)), tune=0.001)
    assert not used(frozen) and verdict(frozen, "rms").startswith("lost at F32[6, 8], F32[8]")


def test_a_call_binds_scalars_and_can_be_disabled():
    inputs = normal((6, 8), (8,))
    with register_rms(example=[*inputs, 1e-5]) as handle:
        for disable, kernels in (([], ["rms"] * 2), (["rms"], [])):
            frozen = same_as_reference(
                lambda f, x, w: f(f(x, w, 0.5), w, 1), handle, rms, inputs, disable=disable
            )
            assert used(frozen) == kernels


def test_a_call_is_not_given_to_another_pattern_of_the_same_name():
    other = register(reference=lambda a, b: a + b, kernel=elementwise("out[i] = a[i] + b[i];"))
    other.remove()
    with register(force=True), pytest.warns(zyxc.ZyxcWarning, match="has not matched"):
        frozen = freeze(lambda a, b: (other(a, b), swiglu(a, b)), normal((2, 8), (2, 8)))
    assert not used(frozen)


def test_only_the_outputs_that_follow_the_rows_are_unfolded():
    def both(a):
        return a * 2, a.sum(0)

    (x,) = normal((2, 3, 6))  # as many columns as rows
    with register("both", both, arity=1) as handle:
        doubled, sums = results = handle(x)
    assert type(results) is tuple
    np.testing.assert_allclose(doubled.numpy(), 2 * x.numpy())
    np.testing.assert_allclose(sums.numpy(), x.numpy().sum((0, 1)), rtol=1e-5)


def test_a_call_may_leave_an_output_unused():
    kernel = elementwise("out[i] = a[i] + b[i]; other[i] = a[i] * b[i];")
    with register("pair", lambda a, b: (a + b, a * b), kernel, force=True) as handle:
        for at in (0, 1):
            frozen = freeze(lambda a, b, at=at: handle(a, b)[at], normal((2, 8), (2, 8)))
            assert used(frozen) == ["pair"]


def test_leading_axes_broadcast():
    with register(force=True) as handle:
        inputs = normal((2, 1, 8), (1, 3, 8))
        frozen = same_as_reference(lambda f, a, b: f(a, b), handle, swiglu, inputs)
    assert used(frozen) == ["swiglu"]


@pytest.mark.parametrize(
    "reference",
    [
        lambda a, b: a.softmax(0) * b,
        lambda a, b: a / a.shape[0] * b,
        lambda a, b: a * b + Tensor.arange(a.shape[0])[:, None],
        lambda a, b: a.cumsum(0) * b,
    ],
)
@pytest.mark.parametrize("rows", [1, 3])
def test_vmap_does_not_fold_a_batch_into_rows_that_interact(reference, rows):
    a, b = normal((2, rows, 8), (2, rows, 8))
    with register(reference=reference, force=True) as handle:
        found = zyxc.vmap(handle)(a, b).numpy()
    np.testing.assert_allclose(found, zyxc.vmap(reference)(a, b).numpy(), rtol=1e-5)


def test_vmap_over_weights_uses_generated_code():
    with register_rms() as handle, pytest.warns(zyxc.ZyxcWarning, match="has not matched"):
        inputs = normal((2, 3, 8), (2, 8))
        frozen = same_as_reference(lambda f, x, w: zyxc.vmap(f)(x, w), handle, rms, inputs)
    assert not used(frozen)


def test_a_loop_body_for_a_gpu_keeps_its_calls():
    inputs = normal((40, 6, 8), (8,))
    with register_rms() as handle, zyxc.Tape():
        results = scanned(handle, *inputs)
        program = Program.capture(list(map(node_of, inputs)), map(node_of, results))
    (body,) = bodies_of(program.controls[0], has_views=False)
    assert [site.callee.pattern for site in body.call_sites] == ["rms"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda x: (x,), TypeError, "got 1 arguments; give 2"),
        (lambda x: (x, 2.0), zyxc.DTypeError, "argument 1 .* is float; give a tensor of F32"),
        (lambda x: (x.double(), x), zyxc.DTypeError, "is a tensor of F64; give a tensor of F32"),
        (lambda x: (x, x.sum()), zyxc.ShapeError, r"got F32\[\] where its example has F32\[4, 8\]"),
        (lambda x: (x, x.transpose(0, 1)), zyxc.ShapeError, "do not broadcast; reshape"),
        (lambda x: (x, x[..., :5]), zyxc.ShapeError, "calling 'swiglu' at its example's ranks"),
    ],
)
def test_a_call_that_does_not_fit_the_example_says_why(arguments, error, message):
    with register() as handle, pytest.raises(error, match=message):
        handle(*arguments(Tensor.ones(2, 3, 8)))
