"""What the transforms accept, and what they say about the rest."""

import numpy as np
import pytest

import zyxc
from tests.transforms.programs import XS, ZYXC, State, W, assert_close, jax_names
from zyxc import DType, DTypeError, ShapeError, TapeError, Tensor

X = Tensor([1.0, 2.0])


def scan_of(change, init):
    return zyxc.scan(lambda carry, _: (change(carry), None), init, length=2)


def doubling(x):
    return zyxc.while_loop(lambda x: x.sum() < 9, lambda x: x * 2, x).sum()


def with_rule(rule):
    return zyxc.grad(lambda x: zyxc.custom_gradient(lambda x: (x, rule))(x).sum())(X)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (
            ShapeError,
            r"carry\['h'\] is F32\[2\].*F32\[\]",
            lambda: scan_of(lambda c: {"h": c["h"].sum()}, {"h": X}),
        ),
        (
            DTypeError,
            r"carry\.more is F32.*F64",
            lambda: scan_of(lambda c: State(c.h, c.more.double()), State(X, X)),
        ),
        (ShapeError, r"carry\[1\] .* missing", lambda: scan_of(lambda c: c[:1], (X, X))),
        (
            DTypeError,
            r"carry\[1\] is 'a' and then 'b'",
            lambda: scan_of(lambda c: (c[0], "b"), (X, "a")),
        ),
        (DTypeError, r"\(carry, y\)", lambda: zyxc.scan(lambda c, x: c, X, X)),
        (ShapeError, r"length is 3, xs is 2", lambda: zyxc.scan(lambda c, x: (c, x), 0, X, 3)),
        (ShapeError, "neither", lambda: zyxc.scan(lambda c, x: (c, x), 0)),
        (
            ShapeError,
            r"state\[0\] is F32\[2\]",
            lambda: zyxc.while_loop(lambda s: s[0][1] < 9, lambda s: [s[0][0]], [X]),
        ),
        (ShapeError, "one truth value", lambda: zyxc.while_loop(lambda x: x < 9, lambda x: x, X)),
        (
            ShapeError,
            r"result\[1\] is F32\[2\] if true",
            lambda: zyxc.cond(True, lambda: (X, X), lambda: (X, X[0])),
        ),
        (DTypeError, "result is F32.* I64", lambda: zyxc.cond(True, lambda: X, X.long)),
        (TapeError, "use scan", lambda: zyxc.grad(doubling)(X)),
        (TapeError, "zyxc.cond", lambda: scan_of(lambda c: c if c > 0 else -c, 1.0)),
        (TapeError, "zyxc.cond", lambda: zyxc.vmap(lambda x: x.item())(X)),
        (ShapeError, "float scalar", lambda: zyxc.grad(lambda x: x)(X)),
        (DTypeError, "argument is I64", lambda: zyxc.grad(lambda x: x * 1.0)(Tensor(1))),
        (ValueError, "argnums", lambda: zyxc.grad(lambda x: x, 1)(X)),
        (ShapeError, r"argument\[0\]", lambda: zyxc.jvp(Tensor.sin, (X,), (X[0],))),
        (ShapeError, "cotangent", lambda: zyxc.vjp(Tensor.sin, X)[1](X[0])),
        (ShapeError, r"args\[1\] has 4", lambda: zyxc.vmap(Tensor.add)(X, XS)),
        (ShapeError, "in_axes", lambda: zyxc.vmap(Tensor.add, (0,))(X, X)),
        (ShapeError, "out_axes is None", lambda: zyxc.vmap(Tensor.sin, 0, None)(X)),
        (IndexError, "index 7", lambda: zyxc.vmap(lambda at: X[at])(Tensor([0, 7, 1])).numpy()),
        (ShapeError, r"argument\[0\]", lambda: with_rule(lambda g: (g[0],))),
        (DTypeError, "got 2 gradients", lambda: with_rule(lambda g: (g, g))),
    ],
)
def test_an_error_names_its_cause(error, message, call):
    with pytest.raises(error, match=message):
        call()


def axes_and_trees(z, w, xs):
    def f(pair, by):
        return {"sum": pair[0] + pair[1].sum() * by["a"], "same": pair[1]}

    return z.vmap(f, ((-1, None), {"a": 0}), {"sum": 1, "same": None})((xs, w), {"a": w[0]})


def jacobian_of_trees(z, w, xs):
    return z.jacobian(lambda w, x: State(z.tanh(x["x"] @ w), [w.sum()]), (0, 1))(w, {"x": xs})


def hessian_of_two_arguments(z, w, xs):
    return z.hessian(lambda w, x: z.sin(x @ w).sum(), (0, 1))(w, xs[0])


def pullback_used_twice(z, w, xs):
    y, pullback = z.vjp(lambda a, b: (z.tanh(b @ a), a), w, xs)
    return y, pullback((xs, w)), z.vmap(lambda s: pullback((xs * s, w)))(w[0])


def argument_that_is_also_closed_over(z, w, xs):
    return z.grad(lambda a: (a * z.grad(lambda b: (a * b * b * w).sum())(a)).sum())(w)


def auxiliary_results(z, w, xs):
    return z.value_and_grad(lambda s, w: ((w * w).sum() * s, {"w": w}), 1, has_aux=True)(2.0, w)


def python_numbers(z, w, xs):
    total, counts = z.scan(lambda c, x: (c + x.sum(), 1), 0, xs)
    return total, counts, z.cond(1, lambda: 0.0, lambda: total), z.grad(z.sin)(0.5)


def loop_that_never_starts(z, w, xs):
    return z.while_loop(lambda s: s.h.sum() > 99, lambda s: State(s.more, s.h), State(w, w.T))


def while_loop_beside_a_gradient(z, w, xs):
    count = z.while_loop(lambda n: n < 3, lambda n: n + 1, 0)
    return z.grad(lambda w: z.sin(w * count).sum())(w)


@pytest.mark.parametrize(
    "program",
    [
        axes_and_trees,
        jacobian_of_trees,
        hessian_of_two_arguments,
        pullback_used_twice,
        argument_that_is_also_closed_over,
        auxiliary_results,
        python_numbers,
        loop_that_never_starts,
        while_loop_beside_a_gradient,
    ],
)
def test_as_in_jax(program):
    jax = jax_names()
    expected = jax.jit(lambda *inputs: program(jax, *inputs))(W, XS)
    assert_close(program(ZYXC, Tensor(W), Tensor(XS)), expected)


def test_a_python_number_takes_the_dtype_that_the_body_gives_it():
    sums, _ = zyxc.scan(lambda c, x: ((c[0] + c[1], c[1] + x), None), (0, 0), X.double())
    assert [(x.dtype, x.item()) for x in sums] == [(DType.F64, 1), (DType.F64, 3)]


@pytest.mark.parametrize("size", [0, 2])
def test_a_branch_that_no_member_takes_adds_nothing_to_a_gradient(size):
    def total(w):
        member = zyxc.vmap(lambda x: zyxc.cond(x > 0, lambda: (w * x).sqrt(), lambda: w * x))
        return member(-Tensor.ones(size)).sum()

    assert zyxc.grad(total)(3.0).item() == -size


def test_a_member_that_skips_a_branch_skips_its_checks():
    safe = zyxc.vmap(lambda at: zyxc.cond(at < 2, lambda: X[at], lambda: 0.0))
    assert safe(Tensor([1, 7, 0])).tolist() == [2, 0, 1]
    with pytest.raises(IndexError, match="index -5"):
        safe(Tensor([1, -5, 7])).numpy()


def test_a_member_that_has_stopped_skips_the_checks_of_the_body():
    def rest(start):
        return zyxc.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + X[s[0]]), (start, 0))

    assert zyxc.vmap(rest)(Tensor([0, 1, 5]))[1].tolist() == [3, 2, 0]


def test_a_custom_gradient_takes_a_tree():
    @zyxc.custom_gradient
    def product(pair):
        return pair[0] * pair[1], lambda g: ((g, -g),)

    assert_close(zyxc.grad(lambda p: product(p).sum())((X, X)), [np.ones(2), -np.ones(2)])
