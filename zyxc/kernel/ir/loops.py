"""The loop IR, which every backend prints: structured loops over typed scalars and vectors."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias, TypeVar

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.ir.index import Index, Variable

_T = TypeVar("_T")


class Space(enum.Enum):
    """A buffer's address space."""

    INPUT = "input"
    OUTPUT = "output"
    WORKSPACE = "workspace"  # passed between the functions of one kernel
    SHARED = "group"  # a group's shared memory
    PRIVATE = "private"  # one for each thread


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    size: int
    space: Space
    is_invariant: bool = False  # seldom changes between runs, like a weight
    may_be_overwritten: bool = False  # an input that an output might alias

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
    SHUFFLE_XOR = enum.auto()  # a distance; the value in the subgroup's thread at `own ^ distance`
    # Only for CPUs with dot products. A word is an I32 that holds several narrow elements.
    LOAD_WORDS = enum.auto()  # an Access to those elements
    DOT_BF16 = enum.auto()  # c plus the products of the elements of the words a and b
    DOT_I16 = enum.auto()
    DOT_U8_I8 = enum.auto()
    # Only for GPUs with tensor cores. A subgroup runs each together; see `gpu/tensor_cores.py`.
    LOAD_FRAGMENTS = enum.auto()  # ldmatrix: an Access to a row of four fragments; a word of each
    LOAD_FRAGMENTS_TRANSPOSED = enum.auto()
    MMA_F16 = enum.auto()  # four words of a, two of b and four sums of c; those of a @ b + c
    MMA_BF16 = enum.auto()


TENSOR_CORE_OPS = frozenset(
    {
        Intrinsic.LOAD_FRAGMENTS,
        Intrinsic.LOAD_FRAGMENTS_TRANSPOSED,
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
        """Whether range analysis proves it, whatever branches and loops are around it."""
        return self.index.low >= 0 and self.index.high + self.width <= self.buffer.size


class Kind(enum.Enum):
    """How the iterations of a loop are run."""

    SERIAL = "for"
    UNROLLED = "unrolled"
    PARALLEL = "parallel"  # in even, consecutive shares for a CPU's threads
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


def loops_in(body: Iterable[Statement], kind: Kind | None = None) -> list[Loop]:
    """At any depth and outermost first, the loops of `kind`, or else all."""
    return [each for each in walk(body) if isinstance(each, Loop) and kind in (None, each.kind)]


def has_barrier(*body: Statement) -> bool:
    return any(isinstance(each, Barrier) for each in walk(body))


def map_bodies(
    statement: Statement, change: Callable[[list[Statement]], Iterable[Statement]]
) -> Statement:
    """A loop or a branch with `change` applied to each of its bodies. Others stay as they are."""
    match statement:
        case Loop(body=body):
            return statement._replace(body=list(change(body)))
        case If(conditions, then, otherwise):
            return If(conditions, list(change(then)), list(change(otherwise)))
    return statement


def with_buffers(body: Iterable[Statement], moved: Mapping[Buffer, Buffer]) -> list[Statement]:
    """`body` with its accesses redirected."""

    def redirected(statement: Statement) -> Statement:
        if isinstance(statement, Define) and isinstance(statement.attr, Access):
            return statement._replace(attr=redirect(statement.attr))
        if isinstance(statement, Store | Prefetch):
            return statement._replace(access=redirect(statement.access))
        return map_bodies(statement, lambda inner: map(redirected, inner))

    def redirect(access: Access) -> Access:
        return replace(access, buffer=moved.get(access.buffer, access.buffer))

    return list(map(redirected, body))


def operands_of(statement: Statement) -> tuple[object, ...]:
    """The values, indices and accesses that it uses, not counting nested statements."""
    match statement:
        case Define(_, _, operands, attr):
            return *operands, attr
        case Bind(_, value):
            return (value,)
        case Loop(_, start, stop):
            return start, stop
        case If(conditions):
            return conditions
    return tuple(statement)


def used_by(statement: Statement) -> Iterator[Value | Variable | Buffer]:
    for operand in operands_of(statement):
        match operand:
            case Value():
                yield operand
            case Index():
                yield from operand.variables
            case Access(buffer, index):
                yield buffer
                yield from index.variables


def defined_by(statement: Statement) -> Value | Variable | None:
    return statement[0] if isinstance(statement, Define | Bind | Loop) else None


@dataclass(eq=False)
class Function:
    """One launch: all of its threads finish before the next function starts."""

    body: list[Statement] = field(default_factory=list)
    locals: list[Buffer] = field(default_factory=list)
    threads: int = 1  # on a GPU, those of one group
    is_invariant: bool = False  # reads and writes only invariant buffers
    shares_per_thread: int = 1  # on a CPU. With more, a fast core can relieve a slow one.

    @property
    def shares(self) -> int:
        return self.threads * self.shares_per_thread

    def written(self) -> set[Buffer]:
        return {each.access.buffer for each in walk(self.body) if isinstance(each, Store)}

    def buffers(self) -> set[Buffer]:
        """The buffers that it reads or writes."""
        operands = (each for statement in walk(self.body) for each in operands_of(statement))
        return {each.buffer for each in operands if isinstance(each, Access)}


class Foreign(Function):
    """A launch that is not in this IR: a kernel in another language, or a call of a library."""

    def __init__(
        self,
        language: str,
        source: Callable[[Sequence[Buffer]], str],
        read: Iterable[Buffer],
        written: Iterable[Buffer],
        groups: int = 0,
    ) -> None:
        """`source` is given the arguments in order. A library needs no `groups`."""
        super().__init__()
        self.language, self.source, self.groups = language, source, groups
        self._read, self._written = set(read), set(written)

    def written(self) -> set[Buffer]:
        return self._written

    def buffers(self) -> set[Buffer]:
        return self._read | self._written


class LoopKernel(NamedTuple):
    """Functions to run in turn, some perhaps often. Each takes inputs, outputs and workspaces."""

    arguments: tuple[Buffer, ...]
    functions: tuple[Function, ...]

    def mapped(self, change: Callable[[Function], _T]) -> tuple[_T, ...]:
        """`change` of each function, called once for one that repeats."""
        return tuple(map(functools.cache(change), self.functions))
