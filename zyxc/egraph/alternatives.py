"""From a traced graph to the alternatives that a planner chooses among."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from zyxc.egraph import rulefiles
from zyxc.egraph.choice import Choice
from zyxc.egraph.engine import Engine, empty_engine
from zyxc.egraph.ordering import acyclic_forms, needed_in_order
from zyxc.egraph.saturation import Report, Saturation
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, VIEWS, Op
from zyxc.graph.program import Instruction

_KINDS = {
    **dict.fromkeys(VIEWS, "view"),
    **dict.fromkeys(ELEMENTWISE, "elementwise"),
    Op.REDUCE: "reduction",
    Op.CONTRACT: "contraction",
    Op.GATHER: "gather",
    Op.SCATTER: "scatter",
    Op.SCAN: "scan",
    Op.CALL: "call",
}


@dataclass
class Alternatives:
    """The ways to compute a graph's roots."""

    # The preferred form of each class that may be needed, every input included. The order is that
    # of the trace and of `serial`, and it is topological for every form.
    values: list[Node]
    # The value of each given node that still has one, which all roots and inputs do.
    canonical: dict[Node, Node]
    # For a value, single ops over earlier values that compute the same and might be faster.
    other_forms: dict[Node, list[Node]]
    # (producer, consumer): the first may be computed inside the kernel of the second.
    fusible: set[tuple[Node, Node]]
    report: Report


def explore(
    nodes: Sequence[Node],
    roots: Sequence[Node],
    disable: frozenset[str] = frozenset(),
    *,
    steady: frozenset[Node] = frozenset(),
) -> Alternatives:
    """Apply every rule but those in `disable` to `Program.nodes()`.

    Work on the `steady` inputs alone is done once, so it counts as free.
    """
    inputs = [node for node in nodes if node.op is Op.INPUT]
    live = {*inputs, *ancestors(roots)}
    with empty_engine(rulefiles.built_in(), disable) as engine:
        saturation = Saturation(engine, [node for node in nodes if node in live], steady)
        saturation.saturate()
        classes = saturation.classes()
        class_of = {node: classes.of[saturation.numbers[node]] for node in nodes if node in live}
        kept = [class_of[node] for node in (*inputs, *roots)]

        choice = Choice(
            acyclic_forms(classes, {}), kept, {classes.of[at] for at in saturation.steady}
        )
        forms = {number: [form] for number, form in choice.preferred.items()}
        for number in classes.contested & forms.keys():
            forms[number] += choice.other_forms(number)
        order = needed_in_order(kept, lambda number: _operands(forms[number]), classes.traced)
        forms = _with_long_concats({number: forms[number] for number in order}, set(kept))
        fusible = _fusible(engine, forms)
        report = saturation.report(classes)

    values: dict[int, Node] = {}
    other_forms: dict[Node, list[Node]] = {}
    for number, options in forms.items():
        values[number], *others = (
            Node(op, tuple([values[at] for at in operands]), shape, dtype, attr)
            for op, operands, shape, dtype, attr in options
        )
        if others:
            other_forms[values[number]] = others
    return Alternatives(
        list(values.values()),
        {node: values[number] for node, number in class_of.items() if number in values},
        other_forms,
        {(values[producer], values[consumer]) for producer, consumer in fusible},
        report,
    )


def _operands(forms: Iterable[Instruction]) -> list[int]:
    return [operand for form in forms for operand in form.operands]


def _with_long_concats(
    forms: dict[int, list[Instruction]], kept: set[int]
) -> dict[int, list[Instruction]]:
    """Rules join two parts at a time. Make one concatenation of each such tree."""
    users = Counter(operand for options in forms.values() for operand in _operands(options))
    for options in list(forms.values()):
        for at, form in enumerate(options):
            if form.op is not Op.CONCAT:
                continue
            parts: list[int] = []
            for part in form.operands:
                inner, *others = forms[part]
                private = users[part] == 1 and part not in kept and not others
                if private and inner.op is Op.CONCAT and inner.attr == form.attr:
                    parts += forms.pop(part)[0].operands
                else:
                    parts.append(part)
            options[at] = form._replace(operands=tuple(parts))
    return forms


def _fusible(engine: Engine, forms: Mapping[int, Sequence[Instruction]]) -> list[tuple[int, int]]:
    engine.insert(
        "Feeds",
        (
            (operand, number, _KINDS[producer.op], _KINDS[consumer.op])
            for number, options in forms.items()
            for consumer in options
            for operand in consumer.operands
            for producer in forms[operand]
            if producer.operands
        ),
    )
    engine.run("fuse")
    return [(producer, consumer) for producer, consumer, _ in engine.tables().rows("Fuse")]
