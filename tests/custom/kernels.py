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
