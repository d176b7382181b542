"""The loop IR, which every backend prints: structured loops over typed scalars and vectors."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.index import Index, Variable


class Space(enum.Enum):
    """Where a buffer lives, and who sees it."""

    INPUT = "input"
    OUTPUT = "output"
    WORKSPACE = "workspace"  # passed between the functions of one kernel
    GROUP = "group"  # shared by the threads of a group
    PRIVATE = "private"  # one for each thread


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    size: int
    space: Space
    is_steady: bool = False  # the same from one run to the next, as a rule
    may_be_overwritten: bool = False  # an input whose memory an output might share

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, or a vector of `lanes`. Only a mutable one is ever assigned again."""

    dtype: DType
    lanes: int = 1
    is_mutable: bool = False


class Intrinsic(enum.Enum):
    """Operations beside the graph's elementwise ones. A comment gives the attribute."""

    LITERAL = enum.auto()  # the bits
    INDEX = enum.auto()  # an Index
    LOAD = enum.auto()  # an Access
    COPY = enum.auto()
    FMA = enum.auto()  # a * b + c, rounded once where the device can
    SPLAT = enum.auto()
    PACK = enum.auto()  # one operand per lane; lanes without one are zero
    LANE = enum.auto()  # the lane to take
    SHUFFLE = enum.auto()  # for each lane, its source among the lanes of both operands
    EXCHANGE = enum.auto()  # a bit; the value in the thread of the subgroup that differs in it
    # Only for CPUs with dot products. A word is an I32 that holds several narrow elements.
    LOAD_WORDS = enum.auto()  # an Access to those elements
    DOT_BF16 = enum.auto()  # c plus the products of the elements of the words a and b
    DOT_I16 = enum.auto()
    DOT_U8_I8 = enum.auto()
    # Only for GPUs with tensor cores. A subgroup runs each together; see `gpu/tensor_cores.py`.
    LOAD_SQUARES = enum.auto()  # an Access to one row of four squares; a word of each
    LOAD_SQUARES_TRANSPOSED = enum.auto()
    MMA_F16 = enum.auto()  # four words of a, two of b and four sums of c; those of a @ b + c
    MMA_BF16 = enum.auto()


OF_TENSOR_CORES = frozenset(
    {
        Intrinsic.LOAD_SQUARES,
        Intrinsic.LOAD_SQUARES_TRANSPOSED,
        Intrinsic.MMA_F16,
        Intrinsic.MMA_BF16,
    }
)


@dataclass(frozen=True)
class Access:
    """`width` neighbouring elements. In a load, any further lanes are zero."""

    buffer: Buffer
    index: Index
    width: int = 1
    is_guarded: bool = False  # elements outside the buffer are not touched, and read as anything

    @property
    def is_in_bounds(self) -> bool:
        """Whether ranges alone prove it, whatever branches and loop bounds are around it."""
        return self.index.low >= 0 and self.index.high + self.width <= self.buffer.size


class Kind(enum.Enum):
    """How the iterations of a loop are run."""

    SERIAL = "for"
    UNROLLED = "unrolled"
    PARALLEL = "parallel"  # in even, consecutive shares among a CPU's threads
    GROUP = "group"  # one per work group
    THREAD = "thread"  # one per thread of a group


class Define(NamedTuple):
    value: Value
    op: Op | Intrinsic
    operands: tuple[Value, ...]
    attr: int | Index | Access | tuple[int, ...] | None


class Assign(NamedTuple):
    target: Value
    value: Value


class Bind(NamedTuple):
    """Makes an integer value, known to lie within the variable's extent, usable in indices."""

    variable: Variable
    value: Value


class Store(NamedTuple):
    access: Access
    value: Value


class Prefetch(NamedTuple):
    access: Access


class Loop(NamedTuple):
    variable: Variable
    start: Index
    stop: Index
    kind: Kind
    body: list[Statement]
    unroll: int = 1


class If(NamedTuple):
    conditions: tuple[Index, ...]  # holds if none is negative
    then: list[Statement]
    otherwise: list[Statement]


class Barrier(NamedTuple):
    """Waits for the other threads of the group."""


Statement: TypeAlias = Define | Assign | Bind | Store | Prefetch | Loop | If | Barrier


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, each before those within it."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)
        elif isinstance(statement, If):
            yield from walk([*statement.then, *statement.otherwise])


@dataclass
class Function:
    """One launch: all of its threads finish before the next function starts."""

    body: list[Statement] = field(default_factory=list)
    locals: list[Buffer] = field(default_factory=list)
    threads: int = 1  # on a GPU, those of one group
    is_steady: bool = False  # reads and writes only steady buffers

    def buffers(self) -> set[Buffer]:
        """Those that it reads or writes."""
        found = set()
        for statement in walk(self.body):
            match statement:
                case Define(attr=Access(buffer)) | Store(Access(buffer)) | Prefetch(Access(buffer)):
                    found.add(buffer)
        return found


class LoopKernel(NamedTuple):
    """Functions to run in turn. Each takes the inputs, the outputs and then the workspaces."""

    arguments: tuple[Buffer, ...]
    functions: tuple[Function, ...]
