"""Printing one function of the loop IR as a GPU kernel. A dialect supplies the language."""

import abc
from collections.abc import Iterator, Sequence
from typing import ClassVar

from zyxc.backends.executable import Code
from zyxc.backends.printer import Printer
from zyxc.graph.dtypes import DType
from zyxc.kernel.gpu.scalars import in_scalars
from zyxc.kernel.index import Index
from zyxc.kernel.loops import Access, Buffer, Define, Function, If, Kind, Loop, Space, Store, walk

ENTRY_POINT = "zyxc_kernel"
# The last argument of generated code, which does nothing once a failed check has set it.
HALT = Buffer("halt", DType.I32, 1, Space.INPUT)


class GpuPrinter(Printer):
    """A dialect sees only scalars, apart from the accesses that it says it `moves_whole`.

    Loops over groups and threads only name the running thread's place, and so must cover the grid.
    """

    group_index: ClassVar[str]
    thread_index: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        self.support: dict[str, str] = {}  # the definitions that the kernel needs, by name

    @abc.abstractmethod
    def moves_whole(self, access: Access) -> bool:
        """Whether one instruction can load or store these aligned elements."""

    @abc.abstractmethod
    def kernel(self, function: Function, arguments: Sequence[Buffer], groups: int) -> str:
        """The entry point. It takes `arguments`, and returns at once if the last holds nonzero."""

    def grid(self, groups: int) -> tuple[int, ...]:
        """The groups to launch along each dimension, for at least that many in all."""
        return (groups,)

    def code(self, function: Function, arguments: Sequence[Buffer]) -> Code:
        """The function takes only those of `arguments` that it touches."""
        body = in_scalars(function.body, self.moves_whole)
        function = Function(body, function.locals, function.threads, function.is_steady)
        reach = max((max(-index.low, index.high) for index in _indices(function)), default=0)
        self.index_type = "i32" if reach < 2**31 - 1 else "i64"
        loops = (each for each in walk(body) if isinstance(each, Loop) and each.kind is Kind.GROUP)
        groups = max((loop.variable.extent for loop in loops), default=1)
        touched = function.buffers()
        source = self.kernel(function, [*filter(touched.__contains__, arguments), HALT], groups)
        return Code(
            source,
            function.threads,
            tuple(self.support.values()),
            is_steady=function.is_steady,
            unused=tuple(at for at, buffer in enumerate(arguments) if buffer not in touched),
            symbol=ENTRY_POINT,
            groups=self.grid(groups),
            group_shape=(function.threads,),
        )

    def prefetch(self, access: Access) -> str:
        raise AssertionError("`in_scalars` drops prefetches")


def _indices(function: Function) -> Iterator[Index]:
    """Every index that the code computes, and each term of one, since terms may cancel."""
    for statement in walk(function.body):
        found: Sequence[Index] = ()
        match statement:
            case Define(attr=Access(index=index) | (Index() as index)) | Store(Access(index=index)):
                found = [index]
            case Loop(start=start, stop=stop):
                found = [start, stop]
            case If(conditions):
                found = conditions
        for nested in (inner for each in found for inner in each.nested()):
            yield nested
            yield Index({atom: abs(weight) for atom, weight in nested.terms.items()})
