"""Printing one function of the loop IR as a GPU kernel. A dialect supplies the language."""

import abc
from collections.abc import Container, Iterator, Sequence
from typing import ClassVar

from zyxc.backends.executable import Code, aligned
from zyxc.backends.printer import Printer
from zyxc.graph.dtypes import DType
from zyxc.kernel.gpu.scalarize import scalarize
from zyxc.kernel.ir.index import Index
from zyxc.kernel.ir.loops import (
    Access,
    Buffer,
    Foreign,
    Function,
    Kind,
    Space,
    loops_in,
    operands_of,
    walk,
)

ENTRY_POINT = "zyxc_kernel"
# The last argument of generated code, which does nothing once a failed check has set it.
HALT = Buffer("halt", DType.I32, 1, Space.INPUT)


class GpuPrinter(Printer):
    """A dialect sees only scalars, except in accesses that pass `has_vector_access`.

    Loops over groups and threads only name the running thread's indices, so they must cover the
    grid.
    """

    group_index: ClassVar[str]
    thread_index: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        self.support: dict[str, str] = {}  # the definitions that the kernel needs, by name

    @abc.abstractmethod
    def has_vector_access(self, access: Access) -> bool:
        """Whether one instruction can load or store these aligned elements."""

    @abc.abstractmethod
    def kernel(self, function: Function, arguments: Sequence[Buffer], groups: int) -> str:
        """The entry point. It takes `arguments`, and returns at once if the last holds nonzero."""

    def grid(self, groups: int) -> tuple[int, ...]:
        """The groups to launch along each dimension, for at least that many in all."""
        return (groups,)

    def code(self, function: Function, arguments: Sequence[Buffer]) -> Code:
        """The function takes only those of `arguments` that it touches."""
        body = scalarize(function.body, self.has_vector_access)
        function = Function(body, function.locals, function.threads, function.is_invariant)
        reach = max((max(-index.low, index.high) for index in _indices(function)), default=0)
        self.index_type = "i32" if reach < 2**31 - 1 else "i64"
        groups = max((loop.variable.extent for loop in loops_in(body, Kind.GROUP)), default=1)
        touched = function.buffers()
        source = self.kernel(function, [*filter(touched.__contains__, arguments), HALT], groups)
        return Code(
            source,
            function.threads,
            tuple(self.support.values()),
            is_invariant=function.is_invariant,
            unused=_positions(arguments, set(arguments) - touched),
            symbol=ENTRY_POINT,
            groups=self.grid(groups),
            group_shape=(function.threads,),
            written=_positions(arguments, function.written()),
            shared_bytes=sum(aligned(x.nbytes) for x in function.locals if x.space is Space.SHARED),
        )

    def may_merge(self, codes: Sequence[Code]) -> bool:
        """Whether this dialect's `codes` can be parts of one launch."""
        return False

    def merged(self, parts: Sequence[tuple[Code, Sequence[int]]], written: tuple[int, ...]) -> Code:
        """Each part has groups of its own, and comes with the numbers of its arguments."""
        raise NotImplementedError

    def prefetch(self, access: Access) -> str:
        raise AssertionError("`in_scalars` drops prefetches")


def foreign_code(function: Foreign, arguments: Sequence[Buffer]) -> Code:
    """A library takes no halt flag, so like a user's code it has no `support`."""
    touched, is_kernel = function.buffers(), function.groups > 0
    return Code(
        function.source([*filter(touched.__contains__, arguments), *[HALT] * is_kernel]),
        function.threads,
        () if is_kernel else None,
        unused=_positions(arguments, set(arguments) - touched),
        symbol=ENTRY_POINT,
        groups=(function.groups,),
        group_shape=(function.threads,),
        written=_positions(arguments, function.written()),
        language=function.language,
    )


def _positions(arguments: Sequence[Buffer], among: Container[Buffer]) -> tuple[int, ...]:
    return tuple(at for at, buffer in enumerate(arguments) if buffer in among)


def _indices(function: Function) -> Iterator[Index]:
    """Every index that the code computes, and each term of one, since terms may cancel."""
    for operand in (each for statement in walk(function.body) for each in operands_of(statement)):
        index = operand.index if isinstance(operand, Access) else operand
        for nested in index.nested() if isinstance(index, Index) else ():
            yield nested
            yield Index({atom: abs(weight) for atom, weight in nested.terms.items()})
