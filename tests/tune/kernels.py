"""Small kernels for the tuner to try: generated ones, and ones written in C."""

import hashlib
import math

from zyxc import DType
from zyxc.backends.executable import Code, Routine
from zyxc.graph import build
from zyxc.graph.program import Program
from zyxc.kernel.lower.fused_op import FusedOp

NEVER = math.inf
COUNT = 100
DOUBLE = f"for (int i = 0; i < {COUNT}; i++) out[i] = 2 * in[i];"
DAWDLE = "for (volatile int spin = 0; spin < {}; spin++) {{}}"


def inputs(*shapes, dtype=DType.F32):
    return [build.placeholder(slot, shape, dtype) for slot, shape in enumerate(shapes)]


def fused_op_of(given, outputs, layouts=None):
    natural = tuple(tuple(range(len(node.shape))) for node in [*given, *outputs])
    return FusedOp(Program.capture(given, outputs), layouts or natural)


def doubling():
    (x,) = inputs((COUNT,))
    return fused_op_of([x], [x * 2])


def code_for(body, ctype="float"):
    head = "#include <math.h>\n#include <stdlib.h>\n#include <stdio.h>\n#include <string.h>\n"
    start = f"void kernel(void **args, int t, int n) {{ {ctype} *in = args[0], *out = args[1];"
    return Code(f"{head}{start}\n{body}\n}}", 1)


class Written:
    """A kernel whose one parameter picks among bodies. It doubles its input, unless told."""

    family = "written"
    is_strict = False

    def __init__(self, *bodies, fused_op=None, ctype="float", default_schedules=1, sizes=(COUNT,)):
        self.fused_op = fused_op or doubling()
        self.key = hashlib.sha256(
            repr((bodies, ctype, sizes, self.fused_op.digest)).encode()
        ).hexdigest()
        self.sizes = sizes
        self.space = {"body": tuple(range(len(bodies)))}
        self.default_schedules = [{"body": at} for at in range(default_schedules)]
        self.codes = [code_for(body, ctype) for body in bodies]

    def canonicalize(self, schedule):
        body = schedule.get("body")
        return {"body": body} if type(body) is int and body in self.space["body"] else None

    def estimate(self, schedule):
        return None

    def routine(self, schedule):
        return Routine((self.codes[schedule["body"]],))
