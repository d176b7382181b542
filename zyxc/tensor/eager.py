"""Computing lazy values when they are needed."""

import contextlib
import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Iterable, Sequence

from zyxc.errors import ZyxcError
from zyxc.graph import build
from zyxc.graph.dtypes import Array
from zyxc.graph.interpreter import interpret
from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import LEAVES, MARKERS, VIEWS, Op
from zyxc.graph.program import Program
from zyxc.plan import Options, run_once
from zyxc.tensor.recording import Cell, on_open_tape, repoint

# Past this many pending nodes, or as much memory (see `build.settle`), a value is computed.
PENDING_LIMIT = 1024
# Below this many element operations, NumPy is done before a compiler would have started.
_WORTH_COMPILING = 1 << 22
_MULTIPLY_ADDS_PER_OPERATION = 32
_COST_NOTHING = LEAVES | VIEWS | MARKERS

# Held while a replay updates state in place, and by whoever is about to read state.
state_lock = threading.RLock()
os.register_at_fork(
    before=state_lock.acquire,
    after_in_parent=state_lock.release,
    after_in_child=state_lock.release,
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lazy: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()
        self.related: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()


_thread = _Thread()


def is_known(node: Node) -> bool:
    return node.value is not None or node.op is Op.DATA


def defer(cell: Cell) -> None:
    """Leave `cell` lazy, unless too much is now waiting on it."""
    node = cell._node
    _thread.lazy[id(cell)] = cell
    if node.pending > PENDING_LIMIT and node.op not in _COST_NOTHING:
        # The running figure counts shared ancestors once per path, so count properly first.
        waiting = ancestors([node], _is_leaf)
        node.pending = sum(source.pending if _is_leaf(source) else 1 for source in waiting)
        if node.pending > PENDING_LIMIT // 2:
            realize([cell])


def _is_leaf(node: Node) -> bool:
    return not node.inputs


def defer_together(cells: Iterable[Cell]) -> None:
    """Compute `cells` along with whatever is needed next, since they share most of their work."""
    for cell in cells:
        _thread.lazy[id(cell)] = _thread.related[id(cell)] = cell


def realize_all() -> None:
    realize(list(_thread.lazy.values()))


def realize(cells: Sequence[Cell]) -> None:
    """Compute the values of `cells`, and those of live tensors on the way, in one program."""
    wanted = [cell._node for cell in cells if not is_known(cell._node)]
    others: list[Cell] = []
    if wanted:
        related = [cell for cell in _thread.related.values() if not on_open_tape(cell._node)]
        for cell in related:
            del _thread.related[id(cell)]
        passed = set(ancestors(wanted, is_known))
        others = related + [
            cell for cell in _thread.lazy.values() if cell._node in passed and _has_work(cell._node)
        ]
        if others:
            # A failed check in a value that nobody asked for must not surface here.
            with contextlib.suppress(ZyxcError, IndexError, ValueError, ZeroDivisionError):
                _compute([*wanted, *(cell._node for cell in others)])
        _compute(wanted)
    for cell in (*cells, *others):
        node = cell._node
        if node.value is not None and node.op is not Op.DATA and not on_open_tape(node):
            repoint(cell, build.data(node.value, node.device))
            _thread.lazy.pop(id(cell), None)


def _has_work(node: Node) -> bool:
    while node.op in MARKERS:
        node = node.inputs[0]
    return node.op not in _COST_NOTHING


def arrays_of(nodes: Sequence[Node]) -> list[Array]:
    """The arrays of `nodes`, which no replay overwrites for as long as the nodes are held."""
    _compute(nodes)
    with state_lock:
        return [build.contents(node) for node in nodes]


def _compute(nodes: Iterable[Node]) -> None:
    wanted = list(dict.fromkeys(node for node in nodes if not is_known(node)))
    if not wanted:
        return
    history = ancestors(wanted, is_known)
    known = [node for node in history if is_known(node)]
    program = Program.capture(known, wanted)
    inputs = arrays_of(known)
    if sum(map(_operations, history)) < _WORTH_COMPILING:
        results = interpret(program, inputs)
    else:
        device = next((node.device for node in wanted if node.device), None)
        options = dataclasses.replace(Options.resolve(device=device, tune=0), is_eager=True)
        results = run_once(program, inputs, options)
    for node, result in zip(wanted, results, strict=True):
        build.settle(node, result)


def _operations(node: Node) -> int:
    if node.op in _COST_NOTHING or node.value is not None:
        return 0
    if node.op is Op.CONTRACT:
        left = zip(node.attr.left, node.inputs[0].shape, strict=True)
        depth = math.prod(size for label, size in left if label < 0)
        return node.size * (1 + depth // _MULTIPLY_ADDS_PER_OPERATION)
    return node.inputs[0].size if node.op is Op.REDUCE else node.size
