"""egglog's e-graph, in this process or in a worker.

egglog starts its thread pool once, and freeing an e-graph waits for that pool. A forked child has
lost the pool's threads, so it keeps each of its e-graphs in a worker process.
"""

import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, cast

from zyxc.errors import ZyxcError
from zyxc.locks import fork_safe_lock
from zyxc.tune.measure.worker import Worker, WorkerDied, WorkerUnavailable

_EXTENSION, _ALIAS = "egglog.bindings", "_egglog"
_import_lock = fork_safe_lock()
_has_lost_pool = False


class EgglogError(Exception):
    """egglog refused a command, or a rule failed."""


class EGraph:
    """Only the thread that made it may use it. `eclass_key` gives the key of an e-class in rows."""

    def __init__(self, eclass_key: Callable[[Any], Any] | None = None) -> None:
        self._graph = graph = _bindings().EGraph()
        self._readers = {"i64": graph.value_to_i64, "String": graph.value_to_string}
        self._eclass_key = eclass_key
        self._tables: Any = None
        weakref.finalize(self, _leak_if_inherited, graph, os.getpid())

    def _outputs(self, command: str) -> Any:
        self._tables = None
        try:
            return self._graph.run_program(*self._graph.parse_program(command))
        except _bindings().EggSmolError as error:
            raise EgglogError(str(error)) from None

    def execute(self, command: str) -> None:
        """Give it one command at a time: the parser is quadratic in the length of its text."""
        self._outputs(command)

    def run(self, ruleset: str) -> tuple[bool, dict[str, int]]:
        """Apply a ruleset once. Returns whether anything changed, and each rule's matches."""
        report = self._outputs(f"(run {ruleset} 1)")[0].report
        return report.updated, report.num_matches_per_rule

    def size(self, table: str = "") -> int:
        """The number of rows in one table, or in all."""
        (output,) = self._outputs(f"(print-size {table})")
        return int(output.size if table else sum(size for _, size in output.sizes))

    def _table(self, name: str) -> Any:
        self._tables = self._tables or self._graph.freeze().functions
        return self._tables[name]

    def sorts(self, name: str) -> list[str]:
        return list(self._table(name).input_sorts)

    def rows(self, name: str) -> list[list[Any]]:
        """Each row's arguments, then its result."""
        table = self._table(name)
        rows = [[*row.inputs, row.output] for row in table.rows]
        for column, sort in enumerate([*table.input_sorts, table.output_sort]):
            if read := self._readers.get(sort, self._eclass_key):
                for row in rows:
                    row[column] = read(row[column])
        return rows


def new_egraph() -> EGraph:
    return cast(EGraph, _RemoteEGraph()) if _has_lost_pool else EGraph()


class _RemoteEGraph:
    """A proxy for an `EGraph` in its own worker process, which ends with this object."""

    def __init__(self) -> None:
        self._worker = worker = Worker(max_calls=sys.maxsize)
        owner = os.getpid()
        weakref.finalize(self, lambda: worker.stop() if os.getpid() == owner else worker.disown())

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: str) -> Any:
        try:
            return self._worker.call(_call_in_worker, method, *arguments)
        except (WorkerDied, WorkerUnavailable) as error:
            raise ZyxcError(
                f"a forked process needs a worker to plan in, and that failed: {error}; "
                "start the process with `spawn`"
            ) from None


@functools.cache
def _workers_egraph() -> EGraph:
    return EGraph(eclass_key=str)  # egglog's own values cannot be pickled.


def _call_in_worker(method: str, *arguments: str) -> Any:
    return getattr(_workers_egraph(), method)(*arguments)


@functools.cache
def _bindings() -> Any:
    """The import fixes the size of the pool. With more than one thread, results vary."""
    with _import_lock:
        before = os.environ.get("RAYON_NUM_THREADS")
        os.environ["RAYON_NUM_THREADS"] = "1"
        try:
            return sys.modules.get(_EXTENSION) or _load_extension()
        finally:
            if before is None:
                del os.environ["RAYON_NUM_THREADS"]
            else:
                os.environ["RAYON_NUM_THREADS"] = before


def _load_extension() -> Any:
    """Load the extension module alone. Its package takes ten times as long, and is not needed."""
    package = importlib.util.find_spec("egglog")
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec(_EXTENSION, folders or [])
    if not spec or not spec.loader:
        return importlib.import_module(_EXTENSION)
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    # Under its own name it would never be bound in the package, if the program imports that later.
    sys.modules.pop(_EXTENSION, None)
    sys.modules[_ALIAS] = extension
    return extension


def _leak_if_inherited(graph: object, owner: int) -> None:
    """Freeing the parent's e-graph would hang a forked child, even at exit."""
    if os.getpid() != owner:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))


def _after_fork() -> None:
    global _has_lost_pool
    _has_lost_pool = _EXTENSION in sys.modules or _ALIAS in sys.modules


os.register_at_fork(after_in_child=_after_fork)
