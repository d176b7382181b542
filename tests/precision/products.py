"""Products of narrow operands, as fused ops."""

from tests.kernel.fused_ops import einsum
from zyxc.graph import build
from zyxc.graph.narrow import WIDE
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.kernel.lower.fused_op import FusedOp


def windows(x):
    padded = build.pad(build.pad(x, 2, 1, 1), 3, 1, 1)
    return build.window(build.window(padded, 2, 3), 3, 3, 2)


def rounded_here(x):
    """Not zero for zero, so the end of a word that is not whole must be cleared."""
    return build.cast(build.cast(x, WIDE[x.dtype]).apply(Op.MAX, 1), x.dtype)


def as_it_is(x):
    return x


# The equation, the operands' shapes, and what is done to the left one.
PRODUCTS = [
    ("mk,nk->mn", (13, 256), (70, 256), as_it_is),
    ("mk,kn->mn", (19, 301), (301, 37), as_it_is),
    ("km,kn->mn", (71, 19), (71, 50), as_it_is),
    ("mk,nk->mn", (5, 4099), (3, 4099), as_it_is),
    ("bmjk,bnjk->bmn", (2, 9, 5, 6), (2, 21, 5, 6), lambda x: build.flip(x, 3)),
    ("mk,nk->mn", (7, 45), (18, 45), rounded_here),
    ("ncyxij,ocij->noyx", (2, 7, 5, 9), (19, 7, 3, 3), windows),
    ("mk,k->m", (37, 131), (131,), as_it_is),
]


def fused_op_of(product, dtypes, chance):
    equation, *shapes, prepare = product
    left, right = inputs = list(map(build.placeholder, (0, 1), shapes, dtypes))
    result = einsum(equation)(*(build.cast(x, WIDE[x.dtype]) for x in (prepare(left), right)))
    program = Program.capture(inputs, [result], invariant=[right] * (chance.random() < 0.4))
    is_shuffled = chance.random() < 0.3
    ranks = [len(node.shape) for node in (*inputs, result)]
    layouts = [tuple(chance.sample(range(n), n) if is_shuffled else range(n)) for n in ranks]
    return FusedOp(program, tuple(layouts))
