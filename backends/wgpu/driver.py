"""The WebGPU runtime."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import wgpu

from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code
from zyxc.backends.gpu.driver import (
    SPIRV_MAGIC,
    Adapter,
    Addition,
    Launch,
    OutOfMemory,
    adopted_binary,
)
from zyxc.backends.protocol import CompileError
from zyxc.backends.wgpu import discovery
from zyxc.backends.wgpu.capabilities import Capabilities
from zyxc.backends.wgpu.dialect import WgslPrinter
from zyxc.backends.wgpu.errors import translate_errors
from zyxc.backends.wgpu.queue import Dispatch, Queue
from zyxc.backends.wgpu.storage import WORD_BYTES, merge_aliases, written_bindings
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array

_USAGE = "STORAGE | UNIFORM | COPY_SRC | COPY_DST"


def adapters() -> list[Adapter]:
    if not discovery.list_adapters():
        raise BackendError(
            "wgpu finds no Vulkan, Metal or Direct3D device; install your GPU's Vulkan driver and "
            "the Vulkan loader (libvulkan1 on Debian)"
        )
    return list(map(discovery.describe, discovery.list_adapters()))


def open_driver(index: int) -> WgpuDriver:
    with translate_errors(doing="open the device"):
        device = discovery.open_device(discovery.list_adapters()[index])
        return WgpuDriver(device, discovery.capabilities_of(device))


def _in_words(nbytes: int) -> int:
    """WebGPU moves and binds only whole words, and at least one."""
    return max(1, -(-nbytes // WORD_BYTES)) * WORD_BYTES


class WgpuDriver:
    additions: Sequence[Addition] = ()

    def __init__(self, device: wgpu.GPUDevice, capabilities: Capabilities) -> None:
        self._device, self._capabilities = device, capabilities
        self.queue = Queue(device)
        # By the code's digest, and the inputs that it reads through outputs.
        self._pipelines: dict[tuple[object, ...], wgpu.GPUComputePipeline] = {}
        self.target = discovery.target_of(device, capabilities)
        notes = {
            "I64 emulated": not capabilities.has_i64,
            "timed by the host's clock": not self.queue.has_clock,
            "long loops refused": capabilities.loop_steps,
        }
        name = discovery.describe(device.adapter).description
        self.description = "; ".join([name, *(note for note in notes if notes[note])])

    def printer(self) -> WgslPrinter:
        return WgslPrinter(self._capabilities)

    def allocate(self, nbytes: int) -> wgpu.GPUBuffer:
        with translate_errors(OutOfMemory, "allocate"):
            return self._device.create_buffer(size=nbytes, usage=_USAGE)

    def upload(self, handle: wgpu.GPUBuffer, array: Array) -> None:
        whole = array.size - array.size % WORD_BYTES
        with translate_errors():
            if whole:
                self.queue.write(handle, 0, array[:whole])
            if rest := array[whole:].tobytes():
                self.queue.write(handle, whole, rest.ljust(WORD_BYTES, b"\0"))

    def download(self, handle: wgpu.GPUBuffer, array: Array) -> None:
        with translate_errors():
            contents = self.queue.read(handle, _in_words(array.size))
        array[:] = np.frombuffer(contents, np.uint8, array.size)

    def copy(self, source: wgpu.GPUBuffer, target: wgpu.GPUBuffer, nbytes: int) -> None:
        with translate_errors():
            encoder = self._device.create_command_encoder()
            encoder.copy_buffer_to_buffer(source, 0, target, 0, _in_words(nbytes))
            self.queue.submit(encoder)

    def finish(self) -> None:
        with translate_errors():
            self.queue.wait()

    def compile(self, codes: Sequence[Code], cache: Cache) -> None:
        """Drivers keep their own binaries."""
        for code in codes:
            if (code.digest,) not in self._pipelines:
                module = _binary(code, cache) if code.library else code.source
                self._pipelines[code.digest,] = self._build(code, module)

    def _build(self, code: Code, module: str | bytes) -> wgpu.GPUComputePipeline:
        if isinstance(module, str):
            module = "\n".join([module, *(code.support or ())])
        with translate_errors(CompileError, f"build {code.symbol}"):
            shader = self._device.create_shader_module(code=module)
            stage = wgpu.ProgrammableStage(module=shader, entry_point=code.symbol)
            return self._device.create_compute_pipeline(layout="auto", compute=stage)

    def batch(self, launches: Sequence[Launch]) -> _Batch:
        return _Batch(self, launches)

    def dispatch(self, launch: Launch) -> Dispatch:
        code, arguments, _ = launch
        if code.support is None:
            self._capabilities.require_bindings([each.nbytes for each in arguments])
            self._capabilities.require_grid(code.groups)
        written_as = {} if code.support is None else _aliases(launch)
        key = (code.digest, *written_as.items())
        if key not in self._pipelines:
            self._pipelines[key] = self._build(code, merge_aliases(code.source, written_as))
        # Generated code may be given more of a tensor than it reads.
        most = self._capabilities.binding_bytes // WORD_BYTES * WORD_BYTES
        entries = [
            {"binding": at, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for at, (buffer, offset, nbytes) in enumerate(arguments)
            if at not in written_as and (size := min(_in_words(nbytes), most))
        ]
        wanted = f"give {code.symbol} its {len(arguments)} arguments, each a binding of group 0"
        with translate_errors(CompileError, f"{wanted} that it uses"):
            layout = self._pipelines[key].get_bind_group_layout(0)
            group = self._device.create_bind_group(layout=layout, entries=entries)
        return Dispatch(self._pipelines[key], group, code.groups)


def _binary(code: Code, cache: Cache) -> bytes:
    binary = adopted_binary(code, cache)
    if not binary.startswith(SPIRV_MAGIC) or len(binary) % WORD_BYTES:
        raise CompileError(
            f"the binary of {code.symbol} is no SPIR-V module, which is what WebGPU loads; give "
            "WGSL as a Source"
        )
    return binary


def _aliases(launch: Launch) -> dict[int, int]:
    """Maps each input that an output aliases to that output."""
    places = [(id(buffer), offset) for buffer, offset, _ in launch.arguments]
    if len(set(places)) == len(places):
        return {}
    written = {places[at]: at for at in written_bindings(launch.code.source)}
    return {at: written[each] for at, each in enumerate(places) if written.get(each, at) != at}


class _Batch:
    """A command buffer can be submitted only once, so each run encodes one anew."""

    def __init__(self, driver: WgpuDriver, launches: Sequence[Launch]) -> None:
        self._driver, self._queue = driver, driver.queue
        self._dispatches = list(map(driver.dispatch, launches))

    def replace(self, at: int, launch: Launch) -> None:
        self._dispatches[at] = self._driver.dispatch(launch)

    def submit(self) -> None:
        with translate_errors(doing="run the kernels"):
            self._queue.submit(self._queue.encoded(self._dispatches))

    def seconds(self, repeats: int) -> float:
        with translate_errors(doing="run the kernels"):
            return self._queue.seconds(self._dispatches * repeats) / repeats
