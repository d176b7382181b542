"""Faults to plant in the compiler, which show that the fuzzer can find one."""

import math
import tempfile
from pathlib import Path
from unittest import mock

import zyxc
from zyxc.backends.executable import Form
from zyxc.kernel.nest import Span
from zyxc.plan.assembly import _Assembly


def rule():
    """x - x becomes 0, which is right for every value but infinity and NaN."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "planted.egg")
        path.write_text(
            '(rewrite (Binary "sub" x x) (Constant "0" d s) :name "planted"'
            " :when ((= s (shape x)) (= d (dtype x))))"
        )
        zyxc.load_rules(path)


def tile():
    """A product's last, partial tile of rows is one row short."""
    strips = Span.strips

    def short(span, builder, name, step, unroll=1):
        for start, size in strips(span, builder, name, step, unroll):
            yield start, size - (name == "row" and 1 < size < step)

    mock.patch.object(Span, "strips", short).start()


def arena():
    """Values in the arena get room for one element too few, which alignment nearly always hides."""
    temporary = _Assembly._temporary

    def short(assembly, form):
        return temporary(assembly, Form((max(1, math.prod(form.shape) - 1),), form.dtype))

    mock.patch.object(_Assembly, "_temporary", short).start()


PLANTS = {plant.__name__: plant for plant in (rule, tile, arena)}
