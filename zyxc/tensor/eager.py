"""Lazy evaluation: when pending tensors are computed, and whether by NumPy or a compiled plan."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from zyxc.backends.fast_numpy import interpret
from zyxc.errors import TapeError, ZyxcError
from zyxc.graph import build
from zyxc.graph.checks import ERRORS
from zyxc.graph.dtypes import Array
from zyxc.graph.encoded import encoding_of
from zyxc.graph.host.collectives import is_collective
from zyxc.graph.host.memory import Contents, Resident
from zyxc.graph.limits import require_memory
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import LEAVES, MARKERS, VIEWS, Op
from zyxc.graph.program import Program
from zyxc.graph.sizes.binding import specialized
from zyxc.graph.sizes.symbols import value_of
from zyxc.plan import Options, run_once
from zyxc.plan.tiering import estimate_ops
from zyxc.tensor.tracing.recording import Cell, on_open_tape, repoint, thread

# Past this many pending nodes, or as much memory (see `build.cache_value`), a value is computed.
PENDING_LIMIT = 1024
# Below this many element operations, work stays on NumPy however often it comes.
_MIN_OPS_TO_COMPILE = 1 << 22
_VIEWS_AND_MARKERS = VIEWS | MARKERS
_FREE_OPS = LEAVES | _VIEWS_AND_MARKERS

# Held while a replay updates state in place, and by whoever reads or assigns what may be state.
state_lock = threading.RLock()
os.register_at_fork(
    before=state_lock.acquire,
    after_in_parent=state_lock.release,
    after_in_child=state_lock.release,
)


_Cells: TypeAlias = list[weakref.ref[Cell]]


class _LazyTensors(threading.local):
    """This thread's lazy tensors, by the serial of each one's node at the time it was added."""

    def __init__(self) -> None:
        self.single: dict[int, _Cells] = {}
        self.groups: dict[int, _Cells] = {}
        self._until_sweep = PENDING_LIMIT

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
        """Drop dead and reassigned tensors whenever the tables have about doubled."""
        self._until_sweep -= added
        if self._until_sweep < 0:
            self.single, self.groups = (
                {cell._node.serial: table[cell._node.serial] for cell in _live_cells(table, table)}
                for table in (self.single, self.groups)
            )
            self._until_sweep = PENDING_LIMIT + len(self.single) + len(self.groups)


_lazy = _LazyTensors()


def _live_cells(table: dict[int, _Cells], serials: Iterable[int]) -> list[Cell]:
    """The live tensors listed under `serials` that have not been repointed since."""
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
    """Leave `cell` lazy, unless its pending graph has grown too large."""
    node = cell._node
    if node.op is Op.DATA:
        return
    _lazy.add(cell)
    if node.pending > PENDING_LIMIT:
        # `pending` counts a shared ancestor once per path, so recount exactly first.
        graph = ancestors([node])
        node.pending = sum(1 if source.inputs else source.pending for source in graph)
        if node.op not in _FREE_OPS:
            weight = node.pending
        else:
            # Materialize a view only if it ends a long chain and does not broadcast its data.
            stored_size = sum(each.size for each in graph if each.op not in _VIEWS_AND_MARKERS)
            weight = len(graph) if value_of(node.size) <= value_of(stored_size) else 0
        if weight > PENDING_LIMIT // 2:
            realize([cell])


def defer_together(cells: Sequence[Cell]) -> None:
    """Compute all of `cells` when one is needed, since they share most of their work."""
    _lazy.add_group(cells)


def realize_all() -> None:
    tables = _lazy.single, _lazy.groups
    realize([cell for table in tables for cell in _live_cells(table, table)])


def realize(cells: Sequence[Cell]) -> None:
    """Compute `cells`, and the live intermediate tensors that they depend on, in one program."""
    wanted = [cell._node for cell in cells if not is_known(cell._node)]
    others: list[Cell] = []
    if wanted:
        serials = [node.serial for node in ancestors(wanted, is_known) if node.value is None]
        others = [cell for cell in _live_cells(_lazy.single, serials) if _has_work(cell._node)]
        others += _live_cells(_lazy.groups, serials)
        if not {cell._node for cell in others} <= {*wanted}:
            # An error in a value that was not requested must not be raised here.
            with contextlib.suppress(ZyxcError, MemoryError, *ERRORS.values()):
                _compute([*wanted, *(cell._node for cell in others)], is_optional=True)
        _compute(wanted)
    with state_lock:
        for cell in (*cells, *others):
            node = cell._node
            if node.value is not None and node.op is not Op.DATA and not on_open_tape(node):
                repoint(cell, build.data(node.value, node.device, node.shape))


def flush_collectives(alongside: Sequence[Cell] = ()) -> None:
    """Run the collectives that are on no open tape, and compute `alongside` in the same program."""
    if unsent := [node for node in thread.unsent if not on_open_tape(node)]:
        _compute([*unsent, *(cell._node for cell in alongside)])
        realize(alongside)


def _has_work(node: Node) -> bool:
    while node.op in MARKERS:
        node = node.inputs[0]
    return node.op not in _FREE_OPS or node.op is Op.CONCAT


def arrays_of(nodes: Sequence[Node]) -> list[Array]:
    """`stored_values`, in the host's memory."""
    return list(map(np.asarray, stored_values(nodes)))


def stored_values(nodes: Sequence[Node]) -> list[Contents]:
    """The values of `nodes`, which no replay overwrites for as long as the nodes are held."""
    _compute(nodes)
    with state_lock:
        return list(map(build.stored, nodes))


def _compute(nodes: Iterable[Node], is_optional: bool = False) -> None:
    """With `is_optional`, nothing is computed if a collective would be needed."""
    wanted = list(dict.fromkeys(node for node in nodes if not is_known(node)))
    for node in wanted:
        if encoded := encoding_of(node):  # A copy of a narrow weight stays narrow.
            node.value = encoded
    if not (wanted := [node for node in wanted if node.value is None]):
        return
    history = ancestors(wanted, is_known)
    if needed := [node for node in history if is_collective(node.attr) and node.value is None]:
        if is_optional:
            return
        # Cache their results, so that a later read on a single rank does not send them again.
        wanted = list(dict.fromkeys([*wanted, *take_collectives(needed)]))
        history = ancestors(wanted, is_known)
    known = [node for node in history if is_known(node)]
    program = specialized(Program.capture(known, wanted))
    inputs = stored_values(known)
    results: Sequence[Contents]
    fetched = sum(each.nbytes for each in inputs if isinstance(each, Resident))
    if estimate_ops(program) + fetched < _MIN_OPS_TO_COMPILE and not program.calls_forced_pattern:
        require_memory(sum(value_of(node.nbytes) for node in wanted), "the values asked for")
        results = interpret(program, list(map(np.asarray, inputs)))
    else:
        device = next((node.device for node in wanted if node.device), None)
        options = dataclasses.replace(Options.resolve(device=device, tune=0), is_eager=True)
        results = run_once(program, inputs, options, is_tiered=True)
    for node, result in zip(wanted, results, strict=True):
        build.cache_value(node, result)


def take_collectives(needed: Sequence[Node]) -> list[Node]:
    """Dequeue `needed` and all earlier collectives, so that every rank runs them in call order."""
    unsent = thread.unsent
    if not set(needed) <= set(unsent):
        raise TapeError(
            "this value depends on an all_reduce that never took place, since its tape was frozen, "
            "failed or is another thread's; make it an output, and read what the replay returns"
        )
    count = unsent.index(needed[-1]) + 1 if needed else 0
    taken, unsent[:count] = unsent[:count], []
    return taken
