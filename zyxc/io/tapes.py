"""Loading a frozen tape from the file that `FrozenTape.save` wrote."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from zyxc.autotune_db.encoding import decoded
from zyxc.backends.devices import canonical_device, canonical_or_auto
from zyxc.errors import BackendError, DistributedError, FormatError, TapeError, ZyxcWarning
from zyxc.graph import build
from zyxc.graph.node import Node, constant
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.graph.transforms.gradients import with_gradient
from zyxc.plan import Options
from zyxc.plan.cache.search_records import import_records
from zyxc.plan.cache.store import effort_of
from zyxc.plan.planner import disableable_names
from zyxc.ranks.world import peers
from zyxc.tensor.handle import view_of
from zyxc.tensor.tracing import tapefile
from zyxc.tensor.tracing.frozen import FrozenTape
from zyxc.tensor.tracing.recording import Cell
from zyxc.tensor.tracing.trace import Trace


def load(
    path: str | os.PathLike[str],
    *,
    device: str | None = None,
    tune: float | None = None,
    math: str | None = None,
    memory: int | None = None,
) -> FrozenTape:
    """A saved tape, ready to carry on from the state that it had. That state is its own.

    On the kind of machine that saved it, it gets its plan back with no trials, unless `tune` asks
    for a longer search than it has had. Anywhere else it is planned as `freeze` would plan it.
    `math` and `memory` are by default those that it was saved with.
    """
    try:
        contents = tapefile.read(Path(path))
        records = list(map(decoded, contents.records))
    except FormatError as error:
        raise FormatError(f"cannot load {os.fspath(path)}: {error}") from None
    if contents.assumes_one_rank and peers():
        raise DistributedError(
            f"cannot load {os.fspath(path)} in a job: it was saved by a single process, so its "
            "all_reduce exchanges nothing; freeze and save it under mpiexec"
        )
    device = device or _if_present(contents.device)
    math = contents.math if math is None else math
    memory = contents.memory if memory is None else memory
    options = Options.resolve(device=device, tune=tune, math=math, memory=memory)
    effort = import_records(records, contents.program, options)
    if tune is None and effort is not None and effort < effort_of(options):
        tune = effort
    # A rule or pattern that this process does not have is left out anyway.
    disable = disableable_names().intersection(contents.disable)
    # The products are rounded already, but the precision also decides which instructions may run.
    precision = contents.precision.lower() if contents.precision else None
    trace = _trace_of(contents)
    return FrozenTape(
        trace, device, tune=tune, disable=disable, precision=precision, math=math, memory=memory
    )


def _if_present(device: str | None) -> str | None:
    try:
        return device and canonical_or_auto(device)
    except BackendError:
        warnings.warn(
            f"the tape was saved for the device {device!r}, which is not here, so it runs on "
            f"{canonical_device(None)}; choose with load(path, device=...)",
            ZyxcWarning,
            stacklevel=3,
        )
        return None


@dataclass
class _LoadedTrace(Trace):
    saved: Program

    def program(self) -> Program:
        return self.saved


def _trace_of(contents: tapefile.Contents) -> Trace:
    program, nodes = contents.program, list[Node]()
    for op, operands, shape, dtype, attr in program.instructions:
        nodes.append(Node(op, tuple(nodes[at] for at in operands), shape, dtype, attr))
    placeholders = nodes[: program.input_count]
    results = [nodes[at] for at in (*program.outputs, *(at for _, at in sorted(program.updates)))]
    cells = [_as_state(build.data(array)) for array in contents.arrays]
    written = results[contents.output_count : len(program.outputs)]
    return _LoadedTrace(
        placeholders=placeholders,
        results=_marked(results, program, nodes),
        state=cells[: len(program.updates)],
        held=cells[len(program.updates) :],
        written=[_as_state(constant(0, node.shape, node.dtype)) for node in written],
        local_state=[],
        read_by_python=[],
        device=None,
        collectives=[nodes[at] for at in program.collectives],
        saved=program,
        guards=program.guards,
        may_skip=contents.may_skip,
        assumes_one_rank=contents.assumes_one_rank,
    )


def _as_state(node: Node) -> Cell:
    """A tape that is open during the load must not take the tensor for one of its own."""
    cell = view_of(node)
    cell._created_at = -1
    return cell


def _marked(results: Sequence[Node], program: Program, nodes: Sequence[Node]) -> list[Node]:
    """The results as an open tape gets them: with the checks, and no way back for a gradient."""
    sources = [node for node in nodes[: program.input_count] if node.dtype.is_float]
    marked = []
    for result in results:
        for failure, failed, details in program.checks:
            inputs = (result, *(nodes[at] for at in (failed, *details)))
            result = Node(Op.CHECK, inputs, result.shape, result.dtype, failure)
        marked.append(with_gradient(result, sources, _refuse) if result.dtype.is_float else result)
    return marked


def _refuse(*_: Node) -> NoReturn:
    raise TapeError(
        "gradient: the target depends on a source through a loaded tape, whose file does not say "
        "what was detached or has a gradient rule of its own. Detach the replay's outputs, or "
        "make the gradient an output of the tape before it is saved"
    )
