"""A batch of launches as one CUDA graph."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from cuda.bindings import driver as cu

from zyxc.backends.cuda.context import Context, Owned, call
from zyxc.backends.executable import Code
from zyxc.backends.gpu.driver import Launch, in_three_dimensions
from zyxc.backends.protocol import CompileError

# A shorter graph may end before the host has launched the next, so it is repeated to be timed.
_TIMED_NODES = 32
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


class Call(NamedTuple):
    """A launch that does not keep its arguments alive."""

    code: Code
    addresses: tuple[int, ...]

    @classmethod
    def of(cls, launch: Launch) -> Call:
        return cls(launch.code, tuple(int(x.handle.value) + x.offset for x in launch.arguments))


class Node(Protocol):
    def update(self, executable: Any, given: Call) -> bool:
        """Give it other arguments in the executable graph. False if that cannot be done."""

    @property
    def handle(self) -> Any: ...


# Adds a node for a call to a graph, after the given nodes.
NodeMaker = Callable[[Any, list[Any], Call], Node]


def _captured(context: Context, enqueue: Callable[[], object]) -> Owned:
    """The graph of what `enqueue` puts on the context's stream."""
    stream = cu.CUstream(context.stream.handle)
    call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        enqueue()
    except BaseException:
        status, graph = cu.cuStreamEndCapture(stream)
        if not status:
            cu.cuGraphDestroy(graph)
        raise
    return Owned(context, call(cu.cuStreamEndCapture, stream), cu.cuGraphDestroy)


class KernelNode:
    """pycuda does not give out a function's handle, so its launch of the function is captured."""

    def __init__(
        self, context: Context, function: Any, graph: Any, after: list[Any], given: Call
    ) -> None:
        code, addresses = given
        groups, threads = map(in_three_dimensions, (code.groups, code.group_shape))
        launch = function.prepare("P" * len(addresses)).prepared_async_call
        with context.blaming(
            f"{code.symbol} cannot be launched with {len(addresses)} pointers, on {groups} groups "
            f"of {threads} threads"
        ):
            alone = _captured(context, lambda: launch(groups, threads, context.stream, *addresses))
        (node,) = call(cu.cuGraphGetNodes, alone.value, 1)
        self._parameters = call(cu.cuGraphKernelNodeGetParams, node)
        if code.support is None:
            _check_signature(self._parameters.func, given)
        self.handle = call(cu.cuGraphAddKernelNode, graph, after, len(after), self._with(given))

    def _with(self, given: Call) -> Any:
        self._parameters.kernelParams = given.addresses, (ctypes.c_void_p,) * len(given.addresses)
        self._parameters.extra = 0
        return self._parameters

    def update(self, executable: Any, given: Call) -> bool:
        call(cu.cuGraphExecKernelNodeSetParams, executable, self.handle, self._with(given))
        return True


def _check_signature(function: Any, given: Call) -> None:
    """The driver would read as many arguments as the function takes, however many there are."""
    answers = (cu.cuFuncGetParamInfo(function, at) for at in itertools.count())
    sizes = [size for _, _, size in itertools.takewhile(lambda answer: not answer[0], answers)]
    if sizes != [_POINTER_BYTES] * len(given.addresses):
        raise CompileError(
            f"{given.code.symbol} takes arguments of {sizes} bytes, but is given "
            f"{len(given.addresses)} pointers; declare one for each input and each output"
        )


class LibraryNode:
    """Whatever a library puts on the stream, as a graph within the graph."""

    def __init__(
        self,
        context: Context,
        enqueue: Callable[[tuple[int, ...]], None],
        graph: Any,
        after: list[Any],
        given: Call,
    ) -> None:
        self._context, self._enqueue = context, enqueue
        child = self._child(given)
        self.handle = call(cu.cuGraphAddChildGraphNode, graph, after, len(after), child.value)

    def _child(self, given: Call) -> Owned:
        return _captured(self._context, lambda: self._enqueue(given.addresses))

    def update(self, executable: Any, given: Call) -> bool:
        """It fails if the library takes other steps for these addresses."""
        child = self._child(given)
        (status,) = cu.cuGraphExecChildGraphNodeSetParams(executable, self.handle, child.value)
        return not status


class _Graph:
    """Calls, each after the one before. Its methods need the context to be current."""

    def __init__(
        self, context: Context, makers: Mapping[str, NodeMaker], calls: Sequence[Call]
    ) -> None:
        self._stream = cu.CUstream(context.stream.handle)
        # The nodes of the executable graph are known by those of this one, so it stays.
        self._source = Owned(context, call(cu.cuGraphCreate, 0), cu.cuGraphDestroy)
        self._nodes: list[Node] = []
        for each in calls:
            after = [node.handle for node in self._nodes[-1:]]
            self._nodes.append(makers[each.code.digest](self._source.value, after, each))
        executable = call(cu.cuGraphInstantiate, self._source.value, 0)
        self._executable = Owned(context, executable, cu.cuGraphExecDestroy)

    def update(self, at: int, given: Call) -> bool:
        return self._nodes[at].update(self._executable.value, given)

    def launch(self) -> None:
        call(cu.cuGraphLaunch, self._executable.value, self._stream)

    def upload(self) -> None:
        """Otherwise the first launch takes the time for it."""
        call(cu.cuGraphUpload, self._executable.value, self._stream)


class GraphBatch:
    def __init__(
        self, context: Context, makers: Mapping[str, NodeMaker], launches: Sequence[Launch]
    ) -> None:
        """`makers` has one for the digest of each code."""
        self._context, self._makers = context, makers
        self._calls = list(map(Call.of, launches))
        self._outdated: set[int] = set()
        with context.current():
            self._graph = _Graph(context, makers, self._calls)

    def replace(self, at: int, launch: Launch) -> None:
        self._calls[at] = Call.of(launch)
        self._outdated.add(at)

    def _updated(self) -> _Graph:
        if not all(self._graph.update(at, self._calls[at]) for at in self._outdated):
            self._graph = _Graph(self._context, self._makers, self._calls)
        self._outdated.clear()
        return self._graph

    def submit(self) -> None:
        with self._context.current():
            self._updated().launch()

    def seconds(self, repeats: int) -> float:
        copies = min(repeats, _TIMED_NODES // len(self._calls)) or 1
        stream, (start, end) = self._context.stream, self._context.events
        with self._context.current():
            graph = self._updated()
            if copies > 1:
                graph = _Graph(self._context, self._makers, self._calls * copies)
            graph.upload()
            start.record(stream)
            for _ in range(repeats // copies):
                graph.launch()
            end.record(stream).synchronize()
            return 1e-3 * float(end.time_since(start)) / (repeats - repeats % copies)
