"""What the statements of the loop IR contain, make and use."""

from collections.abc import Iterator
from typing import TypeAlias

from zyxc.kernel.index import Index, Variable
from zyxc.kernel.loops import Access, Assign, Bind, Define, If, Loop, Statement, Store, Value

Name: TypeAlias = Value | Variable


def made_by(statement: Statement) -> Name | None:
    if isinstance(statement, Define):
        return statement.value
    return statement.variable if isinstance(statement, Bind | Loop) else None


def used_by(statement: Statement) -> Iterator[Name]:
    """What it reads or assigns, the statements within it aside."""
    parts: tuple[object, ...] = ()
    match statement:
        case Define(_, _, operands, attr):
            parts = (*operands, attr)
        case Assign() | Store():
            parts = tuple(statement)
        case Bind(_, value):
            parts = (value,)
        case Loop(_, start, stop):
            parts = (start, stop)
        case If(conditions):
            parts = conditions
    for part in parts:
        if isinstance(part, Value):
            yield part
        elif isinstance(part, Access | Index):
            yield from (part.index if isinstance(part, Access) else part).variables
