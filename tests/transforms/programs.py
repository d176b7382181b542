"""Functions of a matrix `w` and of rows `xs`, each written once for both zyxc and JAX."""

import dataclasses
import functools
from types import SimpleNamespace

import numpy as np

import zyxc
from zyxc import Tensor

random = np.random.default_rng(0)
W, XS = (random.normal(size=shape).astype(np.float32) for shape in [(3, 3), (4, 3)])

ZYXC = SimpleNamespace(
    **{name: getattr(zyxc, name) for name in zyxc.__all__},
    **{name: getattr(Tensor, name) for name in ("tanh", "sin", "log", "sqrt", "round")},
    softmax=lambda x: x.softmax(-1),
    inv=zyxc.linalg.inv,
    sort=lambda x: x.sort().values,
    to_int=lambda x: x.to("int32"),
)


@dataclasses.dataclass
class State:
    h: object
    more: object


@functools.cache
def jax_names():
    import jax
    import jax.numpy as jnp

    jax.tree_util.register_dataclass(State)
    transforms = ["grad", "value_and_grad", "vjp", "jvp", "jacobian", "hessian", "vmap", "jit"]
    return SimpleNamespace(
        **{name: getattr(jax, name) for name in [*transforms, "custom_gradient"]},
        **{name: getattr(jax.lax, name) for name in ("scan", "while_loop", "cond")},
        **{name: getattr(jnp, name) for name in ("tanh", "sin", "log", "sqrt", "round", "sort")},
        softmax=jax.nn.softmax,
        inv=jnp.linalg.inv,
        to_int=lambda x: x.astype("int32"),
    )


def arrays_in(tree):
    if isinstance(tree, State):
        tree = vars(tree)
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, tuple | list):
        return [leaf for part in tree for leaf in arrays_in(part)]
    return [] if tree is None else [tree]


def assert_close(found, expected, tolerance=2e-4):
    for ours, theirs in zip(arrays_in(found), arrays_in(expected), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=tolerance, atol=tolerance)


# Each of these gives a scalar, so that any transform applies to it.


def rnn(z, w, xs, reverse=False):
    def step(h, x):
        h = z.tanh(h @ w + x @ w.T + w[0])
        return h, h * x

    h, ys = z.scan(step, w[1], xs, reverse=reverse)
    return h.sum() + z.sin(ys.cumsum(0)).sum()


def reversed_rnn(z, w, xs):
    return rnn(z, w, xs, reverse=True)


def short_scans(z, w, xs):
    return rnn(z, w, xs[:0]) + rnn(z, w, xs[:1])


def shuffled_carries(z, w, xs):
    """Carries that swap, stay or are dropped, and outputs that the body does not compute."""

    def step(state, x):
        a, b, kept, _, count = state.more
        after = State(state.h + a * kept, (b, a, kept, x["row"], count + 1))
        return after, {"x": x["row"], "old": state.h, "w": w, "twice": (a, a), "none": None}

    last, ys = z.scan(step, State(xs[0], (w[0], w[1], w[2], w[0], 0)), {"row": xs})
    return sum((z.sin(x * 0.3) * (at + 1)).sum() for at, x in enumerate(arrays_in([last, ys])))


def nested_scans(z, w, xs):
    def outer(h, x):
        h, ys = z.scan(lambda h, row: (z.tanh(h * row + x @ w), h.sum()), h, w, reverse=True)
        return h, z.softmax(ys)

    h, ys = z.scan(outer, xs[0], xs)
    return h.sum() + (ys * xs).sum()


def branch(z, w, xs):
    return z.cond(xs[0, 0] > 0, lambda x: z.sin(x @ w).sum(), lambda x: (x * w[0]).sum() ** 2, xs)


def branches_in_a_scan(z, w, xs):
    def step(h, x):
        return z.cond(x[0] > 0, lambda: z.tanh(h @ w) * z.sqrt(x[0]), lambda: h + x), None

    return (z.scan(step, w[0], xs)[0] ** 2).sum()


def scan_in_a_branch(z, w, xs):
    return z.cond(xs[0, 0] > 0, lambda: rnn(z, w, xs), lambda: branch(z, w, -xs))


def guarded_log(z, w, xs):
    """The branch that is not taken gives NaN, with a weight that a batch shares."""
    x = xs[0, 0]
    return z.cond(x > 0, lambda: (w * w * z.log(x)).sum(), lambda: (w * z.sqrt(-x)).sum())


def indexing_scan(z, w, xs):
    def step(total, x):
        return total + z.sort(w[z.to_int(x[0] > 0)] * x)[0] * z.inv(w)[0, 1], None

    return z.sin(z.scan(step, 0.0, xs)[0])


def gradient_in_a_scan(z, w, xs):
    def descend(v, x):
        return v - 0.1 * z.grad(lambda v: z.sin(x @ v).sum())(v), None

    return (z.scan(descend, w, xs)[0] ** 2).sum()


def vmap_in_a_scan(z, w, xs):
    def step(h, x):
        return z.vmap(lambda a, row: z.tanh(a + row @ x))(h, w), None

    return z.scan(step, xs[0], xs)[0].sum()


def own_gradients(z, w, xs):
    @z.custom_gradient
    def scaled(a, b):
        return z.round(a) * b, lambda g: (g * b, g * z.sin(a))

    def step(h, x):
        return z.cond(x[0] > 0, scaled, lambda a, b: a + scaled(b, a), z.sin(h @ w), w[0] * x), None

    return (z.scan(step, scaled(xs[0], w[2]), xs)[0] ** 2).sum()


def exact_own_gradients(z, w, xs):
    @z.custom_gradient
    def wave(a, b):
        y = z.tanh(a)
        return y * b, lambda g: (g * b * (1 - y * y), g * y)

    return z.scan(lambda h, x: (wave(h @ w, x), None), xs[0], xs)[0].sum()


def halving(z, w, xs):
    """The number of iterations depends on `xs`, in the inner loop too."""

    def body(state):
        h, count = state
        inner = z.while_loop(lambda v: (v * v).sum() > 1, lambda v: v * 0.7, h @ w)
        return h * 0.5 + 0.01 * inner, count + 1

    h, count = z.while_loop(lambda state: (state[0] ** 2).sum() > 0.1, body, (xs[0] * 3, 0))
    return h.sum() * count


def halving_in_a_branch(z, w, xs):
    return z.cond(xs[0, 0] > 0, lambda: halving(z, w, xs), lambda: w.sum())


def while_in_a_branch(z, w, xs):
    """The loop is endless for those that do not take its branch, so JAX's vmap of it hangs."""
    x = xs[0, 0]
    return z.cond(
        x > 0, lambda: z.while_loop(lambda v: v < 9, lambda v: v + x * 9, w[0, 0]), lambda: x
    )


REVERSIBLE = [
    rnn,
    reversed_rnn,
    short_scans,
    shuffled_carries,
    nested_scans,
    branch,
    branches_in_a_scan,
    scan_in_a_branch,
    guarded_log,
    indexing_scan,
    gradient_in_a_scan,
    vmap_in_a_scan,
    own_gradients,
    exact_own_gradients,
]
WITH_WHILE = [halving, halving_in_a_branch]


# Each of these applies transforms to such a function.


def over_batch(z, f, w, xs):
    """The members take different branches, and different numbers of iterations."""
    return z.vmap(lambda scale: f(w, xs * scale))(xs[1:, 0] * 2)


def gradient(z, f, w, xs):
    return z.value_and_grad(f, (0, 1))(w, xs)


def vmap_of_grad(z, f, w, xs):
    return over_batch(z, z.grad(f, (0, 1)), w, xs)


def grad_of_vmap(z, f, w, xs):
    return gradient(z, lambda w, xs: z.sin(over_batch(z, f, w, xs) * 0.1).sum(), w, xs)


def jvp_of_vmap(z, f, w, xs):
    return z.jvp(lambda w, xs: over_batch(z, f, w, xs), (w, xs), (w.T, z.sin(xs)))


def vmap_of_jvp(z, f, w, xs):
    return over_batch(z, lambda w, xs: z.jvp(f, (w, xs), (w.T, z.sin(xs))), w, xs)


def vmap_of_vmap(z, f, w, xs):
    return z.vmap(lambda shift: over_batch(z, f, w + shift, xs), 1, 1)(w[:, :2])


def hessian(z, f, w, xs):
    return z.hessian(f)(w, xs)


def grad_of_grad(z, f, w, xs):
    return gradient(z, lambda w, xs: (z.grad(f)(w, xs) * w).sum(), w, xs)


def grad_of_jvp(z, f, w, xs):
    return gradient(z, lambda w, xs: z.jvp(f, (w, xs), (w.T, xs))[1], w, xs)


FORWARD = [jvp_of_vmap, vmap_of_jvp, vmap_of_vmap]
REVERSE = [gradient, vmap_of_grad, grad_of_vmap, hessian, grad_of_grad, grad_of_jvp]


def applied(z, transform, program):
    return functools.partial(transform, z, functools.partial(program, z))
