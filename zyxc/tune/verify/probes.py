"""Small kernels that try each of a GPU's templates, at sizes that are no multiple of a tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from zyxc.backends.executable import Executable, Routine, Step
from zyxc.backends.gpu import merging
from zyxc.backends.protocol import Backend
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.kernel.generator import Allowed
from zyxc.kernel.gpu.generator import SUBGROUPS, TENSOR_CORES
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.kernel.template import Schedule
from zyxc.tune.verify.checker import argument_types


class Probe(NamedTuple):
    name: str  # of what is left out if it fails
    fused_op: FusedOp
    executable: Executable


def _fused(
    body: Callable[..., Sequence[Node]],
    *shapes: tuple[int, ...],
    dtype: DType = DType.F32,
    is_tiled: bool = False,
) -> FusedOp:
    inputs = [build.placeholder(slot, shape, dtype) for slot, shape in enumerate(shapes)]
    outputs = body(*inputs)
    layouts = tuple(tuple(range(len(each.shape))) for each in (*inputs, *outputs))
    return FusedOp(Program.capture(inputs, outputs), layouts, is_tiled=is_tiled)


def _softmax(x: Node) -> Node:
    def over_rows(combine: Op, terms: Node) -> Node:
        last = [len(x.shape) - 1]
        return build.spread(build.reduce(terms, combine, last), last, x.shape)

    powers = (x - over_rows(Op.MAX, x)).apply(Op.EXP)
    return powers / over_rows(Op.ADD, powers)


def _layer(x: Node, weight: Node) -> list[Node]:
    x, weight = (build.cast(each, DType.F32) for each in (x, weight))
    return [build.contract(x, "mk", weight, "nk", "mn").apply(Op.MAX, 0)]


def _attention(*operands: Node) -> list[Node]:
    q, k, v = (build.cast(each, DType.F32) for each in operands)
    scores = build.contract(q, "hme", k, "hne", "hmn")
    row, column = (build.iota(scores.shape, axis, DType.I32) for axis in (1, 2))
    weights = _softmax(build.where(column <= row, scores, -math.inf))
    return [build.contract(weights, "hmn", v, "hne", "hme")]


def _scattered(base: Node, updates: Node) -> list[Node]:
    indices = build.cast(updates.apply(Op.ABS) * 8, DType.I32)
    return [build.scatter(base, indices, updates, 0, Op.ADD)]


def _cases() -> Iterator[tuple[str, str, FusedOp, Schedule]]:
    """What each one tries, its template, and how its schedule differs from the default."""
    softmax, team = _fused(lambda x: [_softmax(x)], (11, 204)), {"across": 0, "team": 64}
    yield "gpu-rows", "gpu-rows", softmax, team | {"exchange": 0}
    columns = _fused(lambda x: [build.reduce(x, Op.ADD, [0])], (150, 36))
    yield "gpu-rows", "gpu-rows", columns, {"across": 1, "team": 4, "split": 2}
    yield SUBGROUPS, "gpu-rows", softmax, team | {"exchange": 1}
    yield "gpu-scan", "gpu-scan", _fused(lambda x: [build.scan(x, Op.ADD, 1)], (3, 150)), {}
    yield "gpu-scatter", "gpu-scatter", _fused(_scattered, (17, 5), (23, 5)), {}
    wide, narrow = (_fused(_layer, (70, 104), (44, 104), dtype=x) for x in (DType.F32, DType.BF16))
    tile = {"down": 8, "across": 8, "rows": 4, "columns": 4, "depth": 16, "ahead": 1, "split": 2}
    yield "gpu-contraction", "gpu-contraction", wide, tile
    yield TENSOR_CORES, "gpu-contraction", narrow, tile | {"tensor": 1}
    attention = _fused(_attention, *[(2, 70, 24)] * 3, dtype=DType.BF16, is_tiled=True)
    yield "tiled", "tiled", attention, {"rows": 48}
    block = {"rows": 64, "columns": 32, "depth": 32, "warps": 4, "stages": 3, "split": 1}
    yield "triton-contraction", "triton-contraction", narrow, block
    yield "triton-tiled", "triton-tiled", attention, block
    scaled = _fused(lambda x, y: [(x * y.apply(Op.EXP)).apply(Op.MAX, 0.1)], (40, 70), (40, 70))
    extremes = _fused(lambda x: [build.reduce(-(x * x) - 1, Op.MAX, [1])], (36, 150))
    for name, fused_op in (("elementwise", scaled), ("reduction", extremes), ("contraction", wide)):
        yield f"ttlang-{name}", f"ttlang-{name}", fused_op, {"rows": 1, "columns": 2, "depth": 2}


def probes(backend: Backend, failed: dict[str, str]) -> Iterator[Probe]:
    """Each does without what has `failed` by then. Those that the device lacks are skipped."""
    for name, family, fused_op, changes in _cases():
        if name in failed or "gpu-rows" in failed:
            continue
        libraries = (each for each in backend.additions if not family.startswith(each))
        allowed = Allowed(frozenset((*failed, *libraries)))
        for generator in backend.generators(fused_op, allowed):
            if generator.is_applicable and (template := generator.template).name == family:
                own = {key: value for key, value in changes.items() if key in template.space}
                if schedule := template.canonicalize(template.default | own):
                    routine = backend.render(generator.kernel(schedule))
                    executable = Executable.of_routine(routine, *argument_types(fused_op))
                    yield Probe(name, fused_op, executable)
    if "gpu-rows" not in failed and not backend.is_partial:
        yield from _merged(backend, Allowed(frozenset(failed)))


def _merged(backend: Backend, allowed: Allowed) -> Iterator[Probe]:
    steps, shape = list[Step](), (11, 204)
    parts = _fused(lambda x: [_softmax(x)], shape), _fused(lambda x: [x * x], shape)
    sizes = {"threads": 64, "team": 64, "across": 0}, {"threads": 256}  # One leaves threads idle.
    for output, (part, own) in enumerate(zip(parts, sizes, strict=True), 1):
        generator = next(backend.generators(part, allowed))
        schedule = generator.template.canonicalize(generator.template.default | own)
        (code,) = backend.render(generator.kernel(schedule or generator.template.default)).codes
        steps.append(Step(code, (0, output)))
    both = _fused(lambda x: [_softmax(x), x * x], shape)
    if len(merged := backend.merged(steps, (), allowed)) == 1:
        empty = Executable.of_routine(Routine(()), *argument_types(both))
        yield Probe(merging.NAME, both, replace(empty, steps=tuple(merged)))
