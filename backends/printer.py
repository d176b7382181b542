"""Printing the loop IR in a language of the C family. A dialect supplies types and operations."""

import abc
from collections.abc import Iterator, Sequence

from zyxc.graph.ops import Op
from zyxc.kernel.ir.index import Index
from zyxc.kernel.ir.listing import Names
from zyxc.kernel.ir.loops import (
    Access,
    Assign,
    Bind,
    Define,
    If,
    Loop,
    Prefetch,
    Statement,
    Store,
    Value,
)

OPERATORS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.AND: "&", Op.OR: "|"}
OPERATORS |= {Op.XOR: "^", Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
LIBM_NAMES = {Op.ROUND: "rint", Op.REM: "fmod", Op.ABS: "fabs"}  # The rest have the op's own name.


class Printer(abc.ABC):
    """Prints one function."""

    index_type: str

    def __init__(self) -> None:
        self.name = Names()

    @abc.abstractmethod
    def type(self, value: Value) -> str: ...

    @abc.abstractmethod
    def expression(self, definition: Define) -> str: ...

    @abc.abstractmethod
    def store(self, access: Access, value: Value) -> str: ...

    @abc.abstractmethod
    def prefetch(self, access: Access) -> str: ...

    @abc.abstractmethod
    def barrier(self) -> str: ...

    @abc.abstractmethod
    def loop_header(self, loop: Loop) -> list[str]:
        """The lines up to and including the loop's opening brace."""

    def index(self, index: Index) -> str:
        return index.format(self.name, clamp="zx_clamp")

    def counted(self, loop: Loop, start: str, stop: str) -> str:
        name = self.name(loop.variable)
        return f"for ({self.index_type} {name} = {start}; {name} < {stop}; {name}++) {{"

    def lines(self, body: Sequence[Statement], indent: str = "  ") -> Iterator[str]:
        for statement in body:
            yield from (indent + line for line in self._statement(statement))

    def _statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Define(value):
                yield f"{self.type(value)} {self.name(value)} = {self.expression(statement)};"
            case Assign(target, value):
                yield f"{self.name(target)} = {self.name(value)};"
            case Bind(variable, value):
                yield f"{self.index_type} {self.name(variable)} = {self.name(value)};"
            case Store(access, value):
                yield f"{self.store(access, value)};"
            case Prefetch(access):
                yield f"{self.prefetch(access)};"
            case Loop(body=body):
                yield from self.loop_header(statement)
                yield from self.lines(body)
                yield "}"
            case If(conditions, then, otherwise):
                yield f"if ({' && '.join(f'{self.index(each)} >= 0' for each in conditions)}) {{"
                yield from self.lines(then)
                if otherwise:
                    yield "} else {"
                    yield from self.lines(otherwise)
                yield "}"
            case _:
                yield f"{self.barrier()};"
