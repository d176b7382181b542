"""Putting classes in an order in which every form that is kept reads only earlier ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from zyxc.egraph.classes import Classes
from zyxc.graph.program import Instruction

_Key = TypeVar("_Key")


def acyclic_forms(
    classes: Classes, wishes: Mapping[int, Sequence[int]]
) -> dict[int, list[Instruction]]:
    """Classes in a topological order, each with the forms that fit it. Traced forms always do.

    `wishes` gives, for a class, others that should come before it if they can.
    """
    placed: dict[int, list[Instruction]] = {}
    tried: set[int] = set()

    def can_come_now(number: int) -> bool:
        if number in placed or number in tried:
            return False
        # A traced class moves forward only if that drags no other work along with it.
        return number >= classes.traced or all(
            operand in placed or not classes.forms[operand][0].operands
            for operand in classes.forms[number][0].operands
        )

    def place(number: int) -> Iterator[int]:
        tried.add(number)
        forms = classes.forms[number]
        fitting = []
        for form in forms if forms[0].operands else forms[:1]:
            for operand in form.operands:
                if can_come_now(operand):
                    yield operand
                if operand not in placed:
                    break
            else:
                fitting.append(form)
        yield from filter(can_come_now, wishes.get(number, ()))
        if fitting:
            placed[number] = fitting

    for number in range(classes.traced):
        if number not in placed:
            tried.clear()
            descend(number, place)
    return placed


def needed_in_order(
    roots: Iterable[int],
    needs: Callable[[int], Iterable[int]],
    traced: int,
    turns: Mapping[int, int] | None = None,
) -> list[int]:
    """What `roots` need: traced classes in their own order, others just before their first user.

    A class in `turns` takes the turn of the earlier one given there.
    """
    needed = set(roots)
    waiting = list(needed)
    while waiting:
        fresh = set(needs(waiting.pop())) - needed
        needed |= fresh
        waiting += fresh

    order: dict[int, None] = {}

    def place(number: int) -> Iterator[int]:
        yield from (operand for operand in needs(number) if operand not in order)
        order[number] = None

    for number in sorted(needed, key=lambda number: ((turns or {}).get(number, number), number)):
        if number < traced and number not in order:
            descend(number, place)
    return list(order)


def descend(start: _Key, visit: Callable[[_Key], Iterator[_Key]]) -> None:
    """Recursion without the call stack: `visit` yields what must be visited before it resumes."""
    stack = [visit(start)]
    while stack:
        deeper = next(stack[-1], None)
        if deeper is None:
            stack.pop()
        else:
            stack.append(visit(deeper))
