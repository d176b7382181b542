"""The user's patterns in a program whose sizes vary.

In a padded program, a user's kernel runs only at the call sites that are made here, so it never
sees the garbage beyond a size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from zyxc.backends.c.toolchain import MissingCompiler
from zyxc.backends.devices import backend_for
from zyxc.backends.protocol import Backend
from zyxc.egraph import Argument, Operand, Pattern
from zyxc.errors import ShapeError
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.graph.sizes.symbols import same, symbols_in
from zyxc.plan.cache.callback_answers import pattern_kernel_for
from zyxc.plan.devices import devices_for
from zyxc.plan.explain.pattern_results import skip_reason
from zyxc.plan.options import Options
from zyxc.plan.patterns import registry
from zyxc.plan.patterns.bounded_calls import BoundedCall, at_bounds, bounded_call
from zyxc.plan.patterns.broadcasts import broadcasts_alike
from zyxc.plan.patterns.occurrences import Occurrence, Probes, at_sizes, occurrences
from zyxc.plan.patterns.registry import RegisteredPattern
from zyxc.plan.plan import Plan

_Signature = tuple[tuple[Operand, ...], tuple[float, ...]]


def plan_with_patterns(
    program: Program,
    options: Options,
    plan_padded: Callable[[Program, Sequence[RegisteredPattern]], Plan],
) -> Plan:
    """Raises ShapeError if a kernel that has to run needs exact sizes. `jit` then specializes."""
    patterns = registry.active_patterns()
    own = [entry for entry in patterns if not entry.is_built_in]
    backends = _backends(program, options) if own else []
    own = [x for x in own if any(not skip_reason(x, b.name, options.disable) for b in backends)]
    if not own:
        return plan_padded(program, patterns)
    calls = _Calls(program, options, own, backends)
    plan = plan_padded(calls.rewritten(program, own), calls.entries(patterns))
    notes = list(calls.notes)
    used = {kernel.pattern for kernel in (*plan.kernels, *plan.setup)}
    if lost := [entry for entry in calls.padded if entry.name not in used]:
        # Without their kernels, the padding of their inputs is wasted.
        said = tuple(f"Pattern {entry.name}: " for entry in lost)
        notes = [x for x in plan.notes if x.startswith(said)] + notes
        kept = [entry for entry in own if entry not in lost]
        plan = plan_padded(calls.rewritten(program, kept), calls.entries(patterns, lost))
    for entry in (entry for entry in calls.padded if entry.name in used):
        how = "is told the live sizes" if entry.takes_live_sizes else "works at the largest sizes"
        notes.append(f"Pattern {entry.name}: its kernel {how}, on padded inputs")
    unmatched = {f"{note.partition(': ')[0]}: no match" for note in notes}
    return replace(plan, notes=(*(x for x in plan.notes if x not in unmatched), *notes))


def _backends(program: Program, options: Options) -> list[Backend]:
    try:
        found = [backend_for(each, options.settings) for each in devices_for(program, options)]
    except MissingCompiler:  # The planner reports that.
        return []
    return list(filter(None, found))


class _Calls:
    """How each occurrence, in the program or in a body, is called."""

    def __init__(
        self,
        program: Program,
        options: Options,
        entries: Sequence[RegisteredPattern],
        backends: Sequence[Backend],
    ) -> None:
        self.notes: dict[str, None] = {}
        self.padded: dict[RegisteredPattern, None] = {}  # those that are called on padded inputs
        self._options, self._backends = options, backends
        self._is_automatic = all(symbol.automatic for symbol in program.symbols)
        self._probes = Probes.of(program)
        self._live: dict[RegisteredPattern, dict[_Signature, BoundedCall]] = {}
        self._bounded = functools.cache(self._call)
        self._calls: dict[Program, list[tuple[Occurrence, BoundedCall]]] = {}
        found = {
            each: occurrences(each, entries, self._probes, options)
            for each in dict.fromkeys(program.with_bodies())
        }
        general = {x.entry for each in found.values() for x in each if x.is_general}
        for body, own in found.items():
            for each in own:
                call = self._bounded(each._replace(inputs=(), outputs=()))
                if isinstance(call, BoundedCall):
                    self._calls.setdefault(body, []).append((each, call))
                else:
                    self._refuse(each, body, call, each.is_general or each.entry not in general)

    def _call(self, occurrence: Occurrence) -> BoundedCall | str:
        entry, operands, scalars = occurrence.entry, occurrence.operands, occurrence.scalars
        if not occurrence.is_general:
            return "it matches only at some sizes"
        if not symbols_in(operands):
            return bounded_call(occurrence, self._probes)
        if self._is_automatic and not entry.takes_live_sizes:
            return "its kernel does not ask for live_sizes"
        if not self._accepts(entry, at_bounds(operands), scalars):
            return "its `when` or its example rules out the largest sizes"
        call = bounded_call(occurrence, self._probes)
        if isinstance(call, str):
            return call
        if call.sizes:
            signature = tuple(Operand(x.shape, x.dtype) for x in call.reference.inputs), scalars
            known = self._live.setdefault(entry, {}).setdefault(signature, call)
            if known.reference != call.reference:
                return "it has the same bounds in two places where other axes vary"
        self.padded[entry] = None
        return call

    def _accepts(
        self, entry: RegisteredPattern, operands: Sequence[Operand], scalars: Sequence[float]
    ) -> bool:
        return (
            entry.takes_any_broadcast or broadcasts_alike(entry.pattern, operands, scalars)
        ) and any(
            pattern_kernel_for(entry, operands, scalars, backend)
            for backend in self._backends
            if not skip_reason(entry, backend.name, self._options.disable)
        )

    def _refuse(self, occurrence: Occurrence, body: Program, why: str, may_raise: bool) -> None:
        entry, (_, at), origins = occurrence.entry, occurrence.outputs[0], dict(body.origins)
        place = origins[at].place if at in origins else f"instruction %{at}"
        symbols = symbols_in(occurrence.operands) or self._probes.large
        names = " and ".join(f"Dim {symbol}" for symbol in symbols)
        fault = f"cannot run at {place} while the size of {names} varies, since {why}"
        if self._is_automatic:  # Sizes that no user asked to vary must not keep a kernel out.
            raise ShapeError(f"pattern {entry.name!r} {fault}")
        if (
            may_raise
            and entry.is_forced
            and self._accepts(entry, at_sizes(occurrence.operands), occurrence.scalars)
        ):
            raise ShapeError(
                f"freeze: pattern {entry.name!r} {fault}. Write its kernel for live_sizes=True, "
                "disable it, or use @zyxc.jit, which plans for each size"
            )
        self.notes[f"Pattern {entry.name}: {fault}"] = None

    def rewritten(self, program: Program, entries: Sequence[RegisteredPattern]) -> Program:
        """With a call site of fixed shapes for each occurrence of `entries`, and no other."""
        making: dict[int, list[tuple[Occurrence, BoundedCall]]] = {}
        for each in self._calls.get(program, ()):
            if each[0].entry in entries:
                making.setdefault(max(at or 0 for at in each[0].inputs), []).append(each)
        nodes, made = list[Node](), dict[int, Node]()
        for at, (op, operands, shape, dtype, attr) in enumerate(program.instructions):
            if op is Op.CONTROL:
                attr = replace(attr, bodies=tuple(self.rewritten(x, entries) for x in attr.bodies))
            node = made.get(at) or Node(op, tuple(nodes[x] for x in operands), shape, dtype, attr)
            nodes.append(
                node if same(node.shape, shape) else Node(Op.RESHAPE, (node,), shape, dtype)
            )
            for occurrence, call in making.get(at, ()):
                outputs = call.outputs(occurrence, [nodes[x or 0] for x in occurrence.inputs])
                made |= {value: outputs[position] for position, value in occurrence.outputs}
        return replace(program, call_sites=()).rebuilt(
            nodes,
            nodes[: program.input_count],
            [nodes[at] for at in program.outputs],
            {nodes[slot]: nodes[at] for slot, at in program.updates},
            [nodes[slot] for slot in program.invariant],
        )

    def entries(
        self, patterns: Iterable[RegisteredPattern], without: Sequence[RegisteredPattern] = ()
    ) -> list[RegisteredPattern]:
        return [
            _told_sizes(entry, self._live[entry]) if entry in self._live else entry
            for entry in patterns
            if entry not in without
        ]


def _told_sizes(
    entry: RegisteredPattern, calls: Mapping[_Signature, BoundedCall]
) -> RegisteredPattern:
    """`entry`, with a reference that also takes the inputs of `calls`, which end in sizes."""
    smaller = {call.reference: call.smaller for call in calls.values()}

    def trace(arguments: Sequence[Argument]) -> Program:
        operands = tuple(each for each in arguments if isinstance(each, Operand))
        call = calls.get((operands, tuple(x for x in arguments if not isinstance(x, Operand))))
        return call.reference if call else entry.pattern.trace(arguments)

    def make_kernel(program: Program, *others: Any) -> Any:
        return entry.make_kernel(program, *others, smaller.get(program, ()))

    return replace(
        entry,
        trace=lambda: Pattern(entry.name, entry.pattern.example, trace),
        make_kernel=make_kernel,
    )
