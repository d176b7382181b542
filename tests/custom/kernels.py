"""Small C kernels, right and wrong, and ways to freeze a function that they match."""

import math

import numpy as np

import zyxc
from zyxc import Tensor

SWIGLU = "out[i] = a[i] / (1 + expf(-a[i])) * b[i];"
DAWDLE = "for (volatile int spin = 0; spin < 2000000; spin++);"


def elementwise(body, before=""):
    """A callback whose kernel runs `body` for each i, on inputs a, b, c and outputs out, other."""

    def kernel(match):
        names = [*"abc"[: len(match.inputs)], *("out", "other")[: len(match.outputs)]]
        pointers = ", ".join(f"*{name} = args[{at}]" for at, name in enumerate(names))
        scalars = "".join(f"float s{at} = {x!r};" for at, x in enumerate(match.scalars))
        return zyxc.Source(f"""
            #include <math.h>
            void kernel(void **args, int thread, int threads) {{
                float {pointers}; {scalars}
                long n = {math.prod(match.outputs[0].shape)};
                {before}
                for (long i = n * thread / threads; i < n * (thread + 1) / threads; i++)
                    {{ {body} }}
            }}""")

    return kernel


def rms_gradient_in_c(match):
    rows, n = match.inputs[0].shape
    return zyxc.Source(f"""
        #include <math.h>
        void kernel(void **args, int thread, int threads) {{
            float *x = args[0], *w = args[1], *g = args[2], *dx = args[3], *dw = args[4];
            if (thread) return;
            for (int i = 0; i < {n}; i++) dw[i] = 0;
            for (int row = 0; row < {rows}; row++, x += {n}, g += {n}, dx += {n}) {{
                float square = 0, along = 0;
                for (int i = 0; i < {n}; i++) square += x[i] * x[i], along += g[i] * w[i] * x[i];
                float r = 1 / sqrtf(square / {n} + 1e-6f);
                for (int i = 0; i < {n}; i++) {{
                    dx[i] = g[i] * w[i] * r - along * r * r * r / {n} * x[i];
                    dw[i] += g[i] * (x[i] * r);
                }}
            }}
        }}""")


def swiglu(a, b):
    return a.silu() * b


def register(name="swiglu", reference=swiglu, kernel=None, arity=2, **options):
    example = options.pop("example", [Tensor.ones(4, 8)] * arity)
    return zyxc.register_pattern(
        name, reference=reference, example=example, kernel=kernel or elementwise(SWIGLU), **options
    )


def normal(*shapes):
    random = np.random.default_rng(0)
    return [Tensor(random.standard_normal(shape, np.float32)) for shape in shapes]


def listed(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def freeze(function, inputs, **options):
    """The frozen function, after checking one replay against the interpreter."""
    with zyxc.Tape(inputs) as tape:
        frozen = tape.freeze(listed(function(*inputs)), **options)
    with zyxc.Tape(inputs) as tape:
        plain = tape.freeze(listed(function(*inputs)), device="reference")
    for found, expected in zip(frozen.replay(inputs), plain.replay(inputs), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)
    return frozen


def used(frozen):
    return [kernel.pattern for kernel in frozen.plan.kernels if kernel.pattern]


def verdict(frozen, name="swiglu"):
    prefix = f"Pattern {name}: "
    lines = [line for line in frozen.explain().splitlines() if line.startswith(prefix)]
    return "\n".join(line.removeprefix(prefix) for line in lines)


def rms(x, w, eps=1e-5):
    return x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt() * w


def _by_rows(names, before, body):
    def kernel(match, **point):
        rows, n = match.inputs[0].shape
        pointers = ", ".join(f"*{name} = args[{at}]" for at, name in enumerate(names))
        return zyxc.Source(f"""
            #include <math.h>
            #define EACH for (long i = 0; i < n; i++)
            void kernel(void **args, int thread, int threads) {{
                float {pointers}, eps = {(*match.scalars, 1e-5)[0]!r};
                long n = {n};
                if (thread) return; /* {point} */
                {before}
                for (long row = 0, at = 0; row < {rows}; row++, at += n) {{
                    float r = 0, s = 0;
                    EACH r += x[at + i] * x[at + i];
                    r = 1 / sqrtf(r / n + eps);
                    {body}
                }}
            }}""")

    return kernel


def rms_forward(before=""):
    return _by_rows("xwy", before, "EACH y[at + i] = x[at + i] * r * w[i];")


def rms_backward(before="", scale=1):
    body = f"""EACH s += g[at + i] * w[i] * x[at + i];
        EACH dx[at + i] = g[at + i] * w[i] * r - x[at + i] * (s * r * r * r / n);
        EACH dw[i] += {scale} * g[at + i] * (x[at + i] * r);"""
    return _by_rows(["x", "w", "g", "dx", "dw"], f"{before} EACH dw[i] = 0;", body)


def register_rms(kernel=None, **options):
    options = {"example": [Tensor.ones(4, 8), Tensor.ones(8)], "force": True, **options}
    return register("rms", rms, kernel or rms_forward(), **options)


def same_as_reference(function, handle, reference, inputs, **options):
    """`function(handle, *inputs)` frozen, after comparing it with `function(reference, ...)`."""
    frozen = freeze(lambda *xs: function(handle, *xs), inputs, **options)
    with zyxc.Tape(inputs) as tape:
        plain = tape.freeze(listed(function(reference, *inputs)), device="reference")
    for found, expected in zip(frozen.replay(inputs), plain.replay(inputs), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)
    return frozen
