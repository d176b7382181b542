"""A batch of launches as one CUDA graph."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from zyxc.backends.cuda.context import Context, call
from zyxc.backends.executable import Code
from zyxc.backends.gpu.driver import Launch, Owned, in_three_dimensions
from zyxc.backends.gpu.rtc import Image
from zyxc.backends.protocol import CompileError

# A shorter graph may end before the host has launched the next, so it is repeated to be timed.
_TIMED_NODES = 32
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


class LaunchArgs(NamedTuple):
    """A launch that does not keep its arguments alive."""

    code: Code
    addresses: tuple[int, ...]
    after: tuple[int, ...]

    @classmethod
    def of(cls, launch: Launch) -> LaunchArgs:
        addresses = tuple(int(x.handle.value) + x.offset for x in launch.arguments)
        return cls(launch.code, addresses, launch.after)


def captured(context: Context, enqueue: Callable[[], object]) -> Owned:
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
        self,
        context: Context,
        function: Any,
        image: Image,
        graph: Any,
        after: list[Any],
        args: LaunchArgs,
    ) -> None:
        self._hidden = (0,) * image.hidden_pointers
        code, addresses = args.code, args.addresses + self._hidden
        groups, threads = map(in_three_dimensions, (code.groups, code.group_shape))
        launch = function.prepare("P" * len(addresses)).prepared_async_call
        with context.as_compile_error(
            f"{code.symbol} cannot be launched with {len(addresses)} pointers, on {groups} groups "
            f"of {threads} threads"
        ):
            alone = captured(context, lambda: launch(groups, threads, context.stream, *addresses))
        (node,) = call(cu.cuGraphGetNodes, alone.value, 1)
        self._parameters = call(cu.cuGraphKernelNodeGetParams, node)
        if code.support is None:
            _check_signature(self._parameters.func, args)
        if image.shared_bytes:
            most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute, self._parameters.func, most, image.shared_bytes)
            self._parameters.sharedMemBytes = image.shared_bytes
        self.handle = call(cu.cuGraphAddKernelNode, graph, after, len(after), self._with(args))

    def _with(self, args: LaunchArgs) -> Any:
        addresses = args.addresses + self._hidden
        self._parameters.kernelParams = addresses, (ctypes.c_void_p,) * len(addresses)
        self._parameters.extra = 0
        return self._parameters

    def update(self, executable: Any, args: LaunchArgs) -> bool:
        call(cu.cuGraphExecKernelNodeSetParams, executable, self.handle, self._with(args))
        return True


def _check_signature(function: Any, args: LaunchArgs) -> None:
    """The driver would read as many arguments as the function takes, however many there are."""
    answers = (cu.cuFuncGetParamInfo(function, at) for at in itertools.count())
    sizes = [size for _, _, size in itertools.takewhile(lambda answer: not answer[0], answers)]
    if sizes != [_POINTER_BYTES] * len(args.addresses):
        raise CompileError(
            f"{args.code.symbol} takes arguments of {sizes} bytes, but is given "
            f"{len(args.addresses)} pointers; declare one for each input and each output"
        )


class LibraryNode:
    """The launches of a library call, captured as a child graph."""

    def __init__(
        self,
        context: Context,
        enqueue: Callable[[tuple[int, ...]], None],
        graph: Any,
        after: list[Any],
        args: LaunchArgs,
    ) -> None:
        self._context, self._enqueue = context, enqueue
        child = self._child(args)
        self.handle = call(cu.cuGraphAddChildGraphNode, graph, after, len(after), child.value)

    def _child(self, args: LaunchArgs) -> Owned:
        return captured(self._context, lambda: self._enqueue(args.addresses))

    def update(self, executable: Any, args: LaunchArgs) -> bool:
        """Fails if the library chooses other kernels for these addresses."""
        child = self._child(args)
        (status,) = cu.cuGraphExecChildGraphNodeSetParams(executable, self.handle, child.value)
        return not status


GraphNode = KernelNode | LibraryNode
# Adds a node for a call to a graph, after the given nodes.
NodeBuilder = Callable[[Any, list[Any], LaunchArgs], GraphNode]


class _Graph:
    """Calls, each after those that it depends on. Its methods need the context to be current."""

    def __init__(
        self, context: Context, builders: Mapping[str, NodeBuilder], calls: Sequence[LaunchArgs]
    ) -> None:
        self._stream = cu.CUstream(context.stream.handle)
        # Nodes of the executable graph are updated through this graph's handles, so it is kept.
        self._source = Owned(context, call(cu.cuGraphCreate, 0), cu.cuGraphDestroy)
        self._nodes: list[GraphNode] = []
        for each in calls:
            after = [node.handle for node in map(self._nodes.__getitem__, each.after)]
            self._nodes.append(builders[each.code.digest](self._source.value, after, each))
        executable = call(cu.cuGraphInstantiate, self._source.value, 0)
        self._executable = Owned(context, executable, cu.cuGraphExecDestroy)

    def update(self, at: int, args: LaunchArgs) -> bool:
        """Give a node other arguments. False if that cannot be done."""
        return self._nodes[at].update(self._executable.value, args)

    def launch(self) -> None:
        call(cu.cuGraphLaunch, self._executable.value, self._stream)

    def upload(self) -> None:
        """Otherwise the first launch takes the time for it."""
        call(cu.cuGraphUpload, self._executable.value, self._stream)


def _in_turn(calls: Sequence[LaunchArgs], copies: int) -> list[LaunchArgs]:
    """Each copy starts when all of the one before has ended."""
    repeated = list(calls)
    for first in range(len(calls), copies * len(calls), len(calls)):
        previous = tuple(range(first - len(calls), first))
        repeated += (
            x._replace(after=tuple(first + at for at in x.after) or previous) for x in calls
        )
    return repeated


class GraphBatch:
    def __init__(
        self, context: Context, builders: Mapping[str, NodeBuilder], launches: Sequence[Launch]
    ) -> None:
        """`builders` has one for the digest of each code."""
        self._context, self._builders = context, builders
        self._calls = list(map(LaunchArgs.of, launches))
        self._outdated: set[int] = set()
        with context.current():
            self._graph = _Graph(context, builders, self._calls)

    def replace(self, at: int, launch: Launch) -> None:
        self._calls[at] = LaunchArgs.of(launch)
        self._outdated.add(at)

    def _updated(self) -> _Graph:
        if not all(self._graph.update(at, self._calls[at]) for at in self._outdated):
            self._graph = _Graph(self._context, self._builders, self._calls)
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
                graph = _Graph(self._context, self._builders, _in_turn(self._calls, copies))
            graph.upload()
            start.record(stream)
            for _ in range(repeats // copies):
                graph.launch()
            end.record(stream).synchronize()
            return 1e-3 * float(end.time_since(start)) / (repeats - repeats % copies)
