"""Operands for attention, and its plans with tiled kernels and in the interpreter."""

from tests.patterns.harness import freeze, normal
from tests.tiled.forcing import forced, tiled


def with_gradients(attention):
    def step(tape, upstream, q, k, v, *mask):
        result = attention(q, k, v, *mask)
        return [result, *tape.gradient((result * upstream).sum(), [q, k, v])]

    return step


def operands(heads=(2, 3), queries=37, keys=75, width=9, value_width=21, shared=None):
    shared = shared or heads
    return normal(
        (*heads, queries, value_width),
        (*heads, queries, width),
        (*shared, keys, width),
        (*shared, keys, value_width),
    )


def both_ways(attention, arrays, disable=(), **schedule):
    with forced(**schedule):
        frozen = freeze(with_gradients(attention), arrays, disable=disable)
    assert tiled(frozen.plan.kernels), frozen.explain()
    return frozen, freeze(with_gradients(attention), arrays, device="reference")


def sdpa(**options):
    return lambda q, k, v, *mask: q.scaled_dot_product_attention(k, v, *mask, **options)
