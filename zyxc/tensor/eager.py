"""Computing lazy values when they are needed."""

import contextlib
import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from zyxc.errors import TapeError, ZyxcError
from zyxc.graph import build
from zyxc.graph.checks import ERRORS
from zyxc.graph.collectives import is_collective
from zyxc.graph.dtypes import Array
from zyxc.graph.interpreter import interpret
from zyxc.graph.limits import require_memory
from zyxc.graph.memory import Contents, Resident
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import LEAVES, MARKERS, VIEWS, Op
from zyxc.graph.program import Program
from zyxc.plan import Options, run_once
from zyxc.tensor.recording import Cell, on_open_tape, repoint, thread

# Past this many pending nodes, or as much memory (see `build.settle`), a value is computed.
PENDING_LIMIT = 1024
# Below this many element operations, NumPy is done before a compiler would have started.
_WORTH_COMPILING = 1 << 22
_MULTIPLY_ADDS_PER_OPERATION = 32
_PASS_ON = VIEWS | MARKERS
_COST_NOTHING = LEAVES | _PASS_ON
# A kernel computes only the elements of these that it reads.
_STORED_BY_NUMPY = frozenset({Op.IOTA, Op.PAD, Op.CONCAT})
_STORES_PER_OPERATION = 16

# Held while a replay updates state in place, and by whoever reads or assigns what may be state.
state_lock = threading.RLock()
os.register_at_fork(
    before=state_lock.acquire,
    after_in_parent=state_lock.release,
    after_in_child=state_lock.release,
)


_Cells: TypeAlias = list[weakref.ref[Cell]]


class _Waiting(threading.local):
    """This thread's lazy tensors, by the serial of the node that each pointed at when it came."""

    def __init__(self) -> None:
        self.single: dict[int, _Cells] = {}
        self.groups: dict[int, _Cells] = {}
        self._room = PENDING_LIMIT

    def add(self, cell: Cell) -> None:
        serial = cell._node.serial
        sharing = self.single.get(serial)
        others = [each for each in sharing if each() is not None] if sharing else []
        self.single[serial] = [*others, weakref.ref(cell)]
        self._count(1)

    def add_group(self, cells: Sequence[Cell]) -> None:
        group = list(map(weakref.ref, cells))
        self.groups.update((cell._node.serial, group) for cell in cells)
        self._count(len(cells))

    def _count(self, added: int) -> None:
        """Sweep out what is dead or has moved on, whenever the tables have about doubled."""
        self._room -= added
        if self._room < 0:
            self.single, self.groups = (
                {cell._node.serial: table[cell._node.serial] for cell in _current(table, table)}
                for table in (self.single, self.groups)
            )
            self._room = PENDING_LIMIT + len(self.single) + len(self.groups)


_waiting = _Waiting()


def _current(table: dict[int, _Cells], serials: Iterable[int]) -> list[Cell]:
    """The tensors filed under `serials` that still point where they did."""
    lists = {id(cells): cells for cells in map(table.get, list(serials)) if cells}
    return [
        cell
        for cells in lists.values()
        for reference in cells
        if (cell := reference()) is not None and table.get(cell._node.serial) is cells
    ]


def is_known(node: Node) -> bool:
    return node.value is not None or node.op is Op.DATA


def defer(cell: Cell) -> None:
    """Leave `cell` lazy, unless too much is now waiting on it."""
    node = cell._node
    if node.op is Op.DATA:
        return
    _waiting.add(cell)
    if node.pending > PENDING_LIMIT:
        # The running figure counts shared ancestors once per path, so count properly first.
        waiting = ancestors([node])
        node.pending = sum(1 if source.inputs else source.pending for source in waiting)
        if node.op not in _COST_NOTHING:
            weight = node.pending
        else:
            # Computing a view pays only if it ends a long chain, and repeats none of its data.
            held = sum(each.size for each in waiting if each.op not in _PASS_ON)
            weight = len(waiting) if node.size <= held else 0
        if weight > PENDING_LIMIT // 2:
            realize([cell])


def defer_together(cells: Sequence[Cell]) -> None:
    """Compute all of `cells` when one is needed, since they share most of their work."""
    _waiting.add_group(cells)


def realize_all() -> None:
    tables = _waiting.single, _waiting.groups
    realize([cell for table in tables for cell in _current(table, table)])


def realize(cells: Sequence[Cell]) -> None:
    """Compute the values of `cells`, and those of live tensors on the way, in one program."""
    wanted = [cell._node for cell in cells if not is_known(cell._node)]
    others: list[Cell] = []
    if wanted:
        passed = [node.serial for node in ancestors(wanted, is_known) if node.value is None]
        others = [cell for cell in _current(_waiting.single, passed) if _has_work(cell._node)]
        others += _current(_waiting.groups, passed)
        if not {cell._node for cell in others} <= {*wanted}:
            # What goes wrong with a value that nobody asked for must not surface here.
            with contextlib.suppress(ZyxcError, MemoryError, *ERRORS.values()):
                _compute([*wanted, *(cell._node for cell in others)], is_optional=True)
        _compute(wanted)
    with state_lock:
        for cell in (*cells, *others):
            node = cell._node
            if node.value is not None and node.op is not Op.DATA and not on_open_tape(node):
                repoint(cell, build.data(node.value, node.device))


def exchange(alongside: Sequence[Cell] = ()) -> None:
    """Send the collectives that no open tape holds, and compute `alongside` by the same program."""
    if due := [node for node in thread.unsent if not on_open_tape(node)]:
        _compute([*due, *(cell._node for cell in alongside)])
        realize(alongside)


def _has_work(node: Node) -> bool:
    while node.op in MARKERS:
        node = node.inputs[0]
    return node.op not in _COST_NOTHING or node.op is Op.CONCAT


def arrays_of(nodes: Sequence[Node]) -> list[Array]:
    """`stored_values`, in the host's memory."""
    return list(map(np.asarray, stored_values(nodes)))


def stored_values(nodes: Sequence[Node]) -> list[Contents]:
    """The values of `nodes`, which no replay overwrites for as long as the nodes are held."""
    _compute(nodes)
    with state_lock:
        return list(map(build.stored, nodes))


def _compute(nodes: Iterable[Node], is_optional: bool = False) -> None:
    """Work that `is_optional` is left undone if it takes a collective."""
    wanted = list(dict.fromkeys(node for node in nodes if not is_known(node)))
    if not wanted:
        return
    history = ancestors(wanted, is_known)
    if needed := [node for node in history if is_collective(node.attr) and node.value is None]:
        if is_optional:
            return
        # Their results are kept, so that no later read on one rank alone sends them again.
        wanted = list(dict.fromkeys([*wanted, *take_collectives(needed)]))
        history = ancestors(wanted, is_known)
    known = [node for node in history if is_known(node)]
    program = Program.capture(known, wanted)
    inputs = stored_values(known)
    results: Sequence[Contents]
    fetched = sum(each.nbytes for each in inputs if isinstance(each, Resident))
    if _operations(program) + fetched < _WORTH_COMPILING:
        require_memory(sum(node.nbytes for node in wanted), "the values asked for")
        results = interpret(program, list(map(np.asarray, inputs)))
    else:
        device = next((node.device for node in wanted if node.device), None)
        options = dataclasses.replace(Options.resolve(device=device, tune=0), is_eager=True)
        results = run_once(program, inputs, options)
    for node, result in zip(wanted, results, strict=True):
        build.settle(node, result)


def take_collectives(needed: Sequence[Node]) -> list[Node]:
    """Those `needed` and all that are due before them, which the caller is now to send.

    So they go in the order of the calls, whichever value a rank happens to read first.
    """
    unsent = thread.unsent
    if not set(needed) <= set(unsent):
        raise TapeError(
            "this value depends on an all_reduce that never took place, since its tape was frozen, "
            "failed or is another thread's; make it an output, and read what the replay returns"
        )
    count = unsent.index(needed[-1]) + 1 if needed else 0
    taken, unsent[:count] = unsent[:count], []
    return taken


def _operations(program: Program) -> int:
    """Roughly how many elements NumPy would work on."""
    steps, total = program.instructions, 0
    for op, operands, shape, _, attr in steps[program.input_count :]:
        size = math.prod(steps[operands[0]].shape if op is Op.REDUCE else shape)
        if op is Op.CONTRACT:
            left = zip(attr.left, steps[operands[0]].shape, strict=True)
            depth = math.prod(length for label, length in left if label < 0)
            total += size * (1 + depth // _MULTIPLY_ADDS_PER_OPERATION)
        elif op not in _COST_NOTHING:
            total += size
        elif op in _STORED_BY_NUMPY:
            total += size // _STORES_PER_OPERATION
    return total
