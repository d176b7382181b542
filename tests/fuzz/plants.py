"""Faults to plant in the compiler, which show that the fuzzer can find one."""

import dataclasses
import math
import tempfile
from pathlib import Path
from unittest import mock

import zyxc
from zyxc.graph.ops import Op
from zyxc.graph.sizes.padding import _Padding
from zyxc.kernel.loop_nests import Span
from zyxc.plan.lower.assembly import _Emitter, _Shared
from zyxc.plan.subprograms.linking import _Linker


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
    add = _Shared.add

    def short(shared, kind, shape, *others):
        shape = (max(1, math.prod(shape) - 1),) if kind == "arena" else shape
        return add(shared, kind, shape, *others)

    mock.patch.object(_Shared, "add", short).start()


def loop():
    """On the CPU, a reverse scan runs forwards."""
    views = _Emitter._views

    def forwards(emitter, control, bases):
        return views(emitter, dataclasses.replace(control, reverse=False), bases)

    mock.patch.object(_Emitter, "_views", forwards).start()


def link():
    """Every copy of a repeated block reads the first copy's weights."""
    value_of = _Linker._value

    def first(linker, value, number):
        return value_of(linker, value, 0 if value.op is Op.INPUT else number)

    mock.patch.object(_Linker, "_value", first).start()


def mask():
    """A reduction takes in what lies beyond a size that varies."""
    masked = _Padding.mask
    mock.patch.object(_Padding, "mask", lambda self, x, axes, *_: masked(self, x, axes)).start()


PLANTS = {plant.__name__: plant for plant in (rule, tile, arena, loop, link, mask)}
