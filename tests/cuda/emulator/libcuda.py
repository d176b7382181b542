"""NVIDIA's driver library, as far as zyxc calls it, with the rules that cuda.h gives each call."""

import collections
import ctypes
import functools
import itertools
import math
import os
import struct
import threading
import time
import traceback
from ctypes import c_char_p, c_int, c_uint

from cuda.bindings.driver import CUresult

from tests.cuda.emulator.hardware import MEMORY_BYTES, Graph, Launch, Memory, Module, Stream

_CONTEXT = 0xC0DE
_ATTRIBUTES = {16: 2, 18: 0}  # the units, and whether it is integrated
_PARAMETERS = struct.Struct("Q7I4xQQQQ")  # CUDA_KERNEL_NODE_PARAMS
_NEED_NO_CONTEXT = ("cuInit", "cuGet", "cuDriver", "cuDevice", "cuCtx")


class Refusal(Exception):
    pass


def require(condition, error="INVALID_VALUE"):
    if not condition:
        raise Refusal(error)


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def words(address, count):
    return tuple((ctypes.c_uint64 * count).from_address(address)) if count else ()


class Driver:
    """Each method whose name starts with `cu` is one of the library's functions."""

    def __init__(self):
        self.memory, self.calls, self.objects = Memory(), collections.Counter(), {}
        self.capability, self.version, self.has_device = (8, 0), 13000, True
        self.is_lost = self._is_initialized = False
        self.lag = 0.0  # of the device's clock
        self.objects[1] = self.objects[0] = Stream()  # the default one
        self._handles, self._thread = itertools.count(0x1000), threading.local()

    def functions(self):
        return {x: self.guarded(getattr(self, x)) for x in dir(self) if x.startswith("cu")}

    def guarded(self, method):
        @functools.wraps(method)
        def function(*arguments):
            self.calls[name := method.__name__] += 1
            try:
                if not name.startswith(_NEED_NO_CONTEXT):
                    require(self._stack, "INVALID_CONTEXT")
                    require(not self.is_lost, "ILLEGAL_ADDRESS")
                method(*arguments)
            except Refusal as refusal:
                return CUresult[f"CUDA_ERROR_{refusal}"]
            except BaseException:  # Nothing can be raised through C.
                traceback.print_exc()
                return CUresult.CUDA_ERROR_UNKNOWN
            return CUresult.CUDA_SUCCESS

        return function

    def new(self, out, thing):
        self.objects[handle := next(self._handles)] = thing
        if out:
            put(out, handle)
        return handle

    def get(self, handle, kind):
        require(isinstance(self.objects.get(handle), kind), "INVALID_HANDLE")
        return self.objects[handle]

    def enqueue(self, handle, work):
        if graph := (stream := self.get(handle, Stream)).capture:
            self._add(0, graph, list(graph.work)[-1:], work)
        else:
            stream.queue.append(work)

    def library_work(self, library, stream, work):
        """By the device's clock it takes as long as the library's entry in the environment says."""
        behaviour = os.environ.get(f"EMULATED_{library.upper()}", "0")
        require(behaviour != "fails", "NOT_SUPPORTED")

        def run():
            began = time.perf_counter()
            work()
            self.lag += time.perf_counter() - began - float(behaviour) - 1e-6

        self.enqueue(stream, run)

    # Devices and contexts

    def cuGetProcAddress(self, name: c_char_p, out, version: c_int, flags, status):
        name = {b"cuGraphInstantiateWithFlags": b"cuGraphInstantiate"}.get(name, name).decode()
        put(out, ctypes.cast(getattr(self.library, name, None), ctypes.c_void_p).value or 0)

    def cuGetErrorString(self, error: c_int, out):
        put(out, self.objects.setdefault(error, CUresult(error).name.encode()), c_char_p)

    def cuInit(self, flags: c_uint):
        require(flags == 0)
        require(self.has_device, "NO_DEVICE")
        self._is_initialized = True

    def cuDriverGetVersion(self, out):
        put(out, self.version, c_int)

    def cuDeviceGetCount(self, out):
        require(self._is_initialized, "NOT_INITIALIZED")
        put(out, 1, c_int)

    def cuDeviceGet(self, out, ordinal: c_int):
        require(ordinal == 0, "INVALID_DEVICE")
        put(out, ordinal, c_int)

    def cuDeviceGetName(self, out, length: c_int, device: c_int):
        (ctypes.c_char * length).from_address(out).value = b"Fibers"

    def cuDeviceGetAttribute(self, out, attribute: c_int, device: c_int):
        put(out, _ATTRIBUTES[attribute], c_int)

    def cuDeviceComputeCapability(self, major, minor, device: c_int):
        put(major, self.capability[0], c_int)
        put(minor, self.capability[1], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device: c_int):
        put(out, _CONTEXT)

    @property
    def _stack(self):
        return vars(self._thread).setdefault("stack", [])

    def cuCtxPushCurrent(self, context):
        require(context == _CONTEXT, "INVALID_CONTEXT")
        self._stack.append(context)

    def cuCtxPopCurrent(self, out):
        require(self._stack, "INVALID_CONTEXT")
        put(out, self._stack.pop())

    # Memory

    def cuMemAlloc(self, out, nbytes):
        require(nbytes)
        require(sum(self.memory.sizes.values()) + nbytes <= MEMORY_BYTES, "OUT_OF_MEMORY")
        put(out, self.memory.allocate(nbytes))

    def cuMemFree(self, address):
        require(address in self.memory.sizes)
        self.memory.free(address)

    def _copy(self, target, source, nbytes, stream, *on_device):
        require(all(self.memory.holds(address, nbytes) for address in on_device))
        self.enqueue(stream, lambda: ctypes.memmove(target, source, nbytes))

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self._copy(target, source, nbytes, stream, target)

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self._copy(target, source, nbytes, stream, source)

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        self._copy(target, source, nbytes, stream, target, source)

    # Streams and events

    def cuStreamCreate(self, out, flags: c_uint):
        require(flags in (0, 1))
        self.new(out, Stream())

    def cuStreamSynchronize(self, handle):
        require(not (stream := self.get(handle, Stream)).capture, "STREAM_CAPTURE_UNSUPPORTED")
        self.is_lost = not stream.drain()
        require(not self.is_lost, "ILLEGAL_ADDRESS")

    def cuStreamQuery(self, handle):
        require(not self.get(handle, Stream).queue, "NOT_READY")

    def cuCtxSynchronize(self):
        for handle in [at for at, each in self.objects.items() if isinstance(each, Stream)]:
            self.cuStreamSynchronize(handle)

    def cuStreamWaitEvent(self, handle, event, flags: c_uint):
        require(flags == 0)
        if record := self.get(event, dict).get("record"):
            other = self.get(record["stream"], Stream)
            self.enqueue(handle, lambda: other.drain(until=lambda: record["time"]))

    def cuStreamBeginCapture(self, handle, mode: c_int):
        require(mode in range(3) and not (stream := self.get(handle, Stream)).capture)
        stream.capture = Graph()

    def cuStreamEndCapture(self, handle, out):
        require(graph := (stream := self.get(handle, Stream)).capture, "ILLEGAL_STATE")
        stream.capture = None
        self.new(out, graph)

    def cuEventCreate(self, out, flags: c_uint):
        self.new(out, {})

    def cuEventRecord(self, handle, stream):
        record = self.get(handle, dict)["record"] = {"stream": stream, "time": None}
        self.enqueue(stream, lambda: record.update(time=time.perf_counter() - self.lag))

    def cuEventQuery(self, handle):
        require(self.get(handle, dict)["record"]["time"], "NOT_READY")

    def cuEventSynchronize(self, handle):
        self.cuStreamSynchronize(self.get(handle, dict)["record"]["stream"])

    def cuEventElapsedTime(self, out, start, end):
        start, end = (self.get(each, dict)["record"]["time"] for each in (start, end))
        require(start and end, "NOT_READY")
        put(out, 1e3 * (end - start), ctypes.c_float)

    # Modules and launches

    def cuModuleLoadDataEx(self, out, image, count: c_uint, options, values):
        for at in range(1, count, 2):  # pycuda asks for two logs, and reads back their lengths.
            put(values + 8 * at, 0)
        require(module := Module.at(image), "INVALID_IMAGE")
        self.new(out, module)

    def cuModuleGetFunction(self, out, handle, symbol: c_char_p):
        require((module := self.get(handle, Module)).defines(symbol), "NOT_FOUND")
        self.new(out, [module.kernel, 48 << 10])

    def cuModuleUnload(self, handle):
        del self.objects[handle]

    def cuFuncSetBlockShape(self, function, x: c_int, y: c_int, z: c_int):
        require(x * y * z <= 1024)

    def cuFuncSetAttribute(self, function, attribute: c_int, value: c_int):
        require(attribute == 8 and value <= 163 << 10)  # the most dynamic shared memory
        self.get(function, list)[1] = value

    def cuFuncGetParamInfo(self, function, at, offset, size):
        require(at < len(sizes := self.get(function, list)[0].sizes))
        put(offset, sum(sizes[:at]))
        put(size, sizes[at])

    def _launch(self, function, groups, threads, shared_bytes, pointers, extra):
        kernel, most_shared = self.get(function, list)
        require(0 < groups[0] < 2**31 and all(0 < count < 2**16 for count in groups[1:]))
        require(0 < math.prod(threads) <= kernel.most_threads and threads[2] <= 64)
        require(shared_bytes <= most_shared and not (pointers and extra))
        if extra:
            is_buffer, buffer, is_size, size, end = words(extra, 5)
            require((is_buffer, is_size, end) == (1, 2, 0))
            require(words(size, 1)[0] >= sum(kernel.sizes), "LAUNCH_OUT_OF_RESOURCES")
            addresses = words(buffer, len(kernel.sizes))
        else:
            addresses = tuple(words(each, 1)[0] for each in words(pointers, len(kernel.sizes)))
        return Launch(function, kernel, groups, threads, addresses, shared_bytes)

    def cuLaunchKernel(
        self, function, gx: c_uint, gy: c_uint, gz: c_uint, x: c_uint, y: c_uint, z: c_uint,
        shared_bytes: c_uint, stream, pointers, extra,
    ):  # fmt: skip
        launch = self._launch(function, (gx, gy, gz), (x, y, z), shared_bytes, pointers, extra)
        self.enqueue(stream, launch)

    # Graphs. A node is a tuple of its graph, and an executable graph one of a clone.

    def cuGraphCreate(self, out, flags: c_uint):
        require(flags == 0)
        self.new(out, Graph())

    def cuGraphDestroy(self, handle):
        for node in self.get(handle, Graph).work:
            del self.objects[node]
        del self.objects[handle]

    def _add(self, out, graph, after, work):
        require(len(set(after)) == len(after) and all(node in graph.work for node in after))
        node = self.new(out, (graph,))
        graph.work[node], graph.after[node] = work, after

    def _launch_at(self, address):
        fields = _PARAMETERS.unpack(ctypes.string_at(address, _PARAMETERS.size))
        return self._launch(fields[0], fields[1:4], fields[4:7], *fields[7:10])

    def cuGraphAddKernelNode(self, out, graph, after, count, parameters):
        self._add(out, self.get(graph, Graph), words(after, count), self._launch_at(parameters))

    def cuGraphAddChildGraphNode(self, out, graph, after, count, child):
        self._add(out, self.get(graph, Graph), words(after, count), self.get(child, Graph).clone())

    def cuGraphGetNodes(self, graph, out, count):
        nodes = list(self.get(graph, Graph).work)
        for at, node in enumerate(nodes[: words(count, 1)[0]]):
            put(out + 8 * at, node)
        put(count, len(nodes))

    def cuGraphKernelNodeGetParams(self, node, out):
        require(isinstance(launch := self.get(node, tuple)[0].work[node], Launch))
        # The arguments stay the node's own, so pointers that are used later must be new ones.
        fields = launch.function, *launch.groups, *launch.threads, 0, 0, 0xDEAD, 0, _CONTEXT
        ctypes.memmove(out, _PARAMETERS.pack(*fields), _PARAMETERS.size)

    def cuGraphInstantiate(self, out, graph, flags):
        require(flags == 0)
        self.new(out, (self.get(graph, Graph).clone(),))

    def cuGraphExecDestroy(self, executable):
        self.get(executable, tuple)
        del self.objects[executable]

    def _work_with(self, executable, node, kind):
        (graph,) = self.get(executable, tuple)
        require(node in self.objects and isinstance(graph.work.get(node), kind))
        return graph.work

    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        self._work_with(executable, node, Launch)[node] = self._launch_at(parameters)

    def cuGraphExecChildGraphNodeSetParams(self, executable, node, child):
        work, child = self._work_with(executable, node, Graph), self.get(child, Graph)
        require(len(child.work) == len(work[node].work))
        work[node] = child.clone()

    def cuGraphUpload(self, executable, stream):
        self.get(executable, tuple), self.get(stream, Stream)

    def cuGraphLaunch(self, executable, stream):
        require(not self.get(stream, Stream).capture, "STREAM_CAPTURE_UNSUPPORTED")
        self.objects[stream].queue += self.get(executable, tuple)[0].in_order()
