"""Which classes, forms and matches the planner gets, and in what order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zyxc.egraph.choice import Choice
from zyxc.egraph.classes import Classes
from zyxc.egraph.ordering import acyclic_forms, needed_in_order
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction


class Site(NamedTuple):
    """The classes that a match reads and gives."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def place(
    classes: Classes, roots: Sequence[int], steady: set[int], sites: Sequence[Site]
) -> tuple[dict[int, list[Instruction]], set[Site]]:
    """Each class that may be needed, in order, with its preferred form and then its others.

    Also the sites that fit: their inputs come before their last output and need none of them.
    """
    usable = acyclic_forms(classes, _before_last_output(sites))
    choice = Choice(usable, roots, steady)
    forms = {number: [form] for number, form in choice.preferred.items()}
    for number in classes.contested & forms.keys():
        forms[number] += choice.other_forms(number)

    def needed(extra: Mapping[int, Sequence[int]], turns: Mapping[int, int]) -> list[int]:
        def needs(number: int) -> list[int]:
            return [*_operands(forms[number]), *extra.get(number, ())]

        return needed_in_order(roots, needs, classes.traced, turns)

    order = needed({}, {})
    if sites:
        _keep_routes_to({at for site in sites for at in site.outputs}, set(order), usable, forms)
        positions = {number: position for position, number in enumerate(usable)}
        sites = [site for site in sites if _fits(site, positions, forms)]
        # A kernel runs at its last output, so the users of its first must not come in between.
        turns = {max(site.outputs): min(site.outputs) for site in sites}
        order = needed(_before_last_output(sites), turns)
    ordered = {number: forms[number] for number in order}
    fitting = {site for site in sites if max(site.outputs) in ordered}
    whole = {*roots, *(at for site in fitting for at in (*site.inputs, *site.outputs))}
    return _with_long_concats(ordered, whole), fitting


def _operands(forms: Iterable[Instruction]) -> list[int]:
    return [operand for form in forms for operand in form.operands]


def _before_last_output(sites: Iterable[Site]) -> dict[int, list[int]]:
    before: dict[int, list[int]] = {}
    for inputs, outputs in sites:
        last = max(outputs)
        before.setdefault(last, []).extend(at for at in (*inputs, *outputs) if at != last)
    return before


def _keep_routes_to(
    matched: set[int],
    needed: set[int],
    usable: Mapping[int, Sequence[Instruction]],
    forms: dict[int, list[Instruction]],
) -> None:
    """A cheaper form may go around a pattern's output. Keep the traced way through it as well."""
    bypassed: set[int] = set()
    for number, (traced, *_) in usable.items():
        leads = not bypassed.isdisjoint(traced.operands)
        if leads and traced not in forms[number]:
            forms[number].append(traced)
        if number not in needed and (leads or number in matched):
            bypassed.add(number)


def _fits(
    site: Site, positions: Mapping[int, int], forms: Mapping[int, Sequence[Instruction]]
) -> bool:
    members, last = (*site.inputs, *site.outputs), max(site.outputs)
    if last not in positions or any(
        at not in positions or positions[at] > positions[last] for at in members
    ):
        return False
    first = min(positions[at] for at in site.outputs)
    waiting, seen = list(site.inputs), set(site.inputs)
    while waiting:
        number = waiting.pop()
        if positions[number] > first:
            fresh = set(_operands(forms[number])) - seen
            seen |= fresh
            waiting += fresh
    return seen.isdisjoint(site.outputs)


def _with_long_concats(
    forms: dict[int, list[Instruction]], whole: set[int]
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
                private = users[part] == 1 and part not in whole and not others
                if private and inner.op is Op.CONCAT and inner.attr == form.attr:
                    parts += forms.pop(part)[0].operands
                else:
                    parts.append(part)
            options[at] = form._replace(operands=tuple(parts))
    return forms
