"""Buffers in WGSL: declaring them, and loading and storing their elements."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from zyxc.backends.wgpu.scalars import Scalars
from zyxc.graph.dtypes import DType
from zyxc.kernel.ir.index import Index
from zyxc.kernel.ir.loops import Access, Buffer, Define, Function, Space, Store, walk

WORD_BYTES = 4


def written_bindings(source: str) -> list[int]:
    return list(map(int, re.findall(r"@binding\((\d+)\) var<storage, read_write>", source)))


def merge_aliases(source: str, written_as: Mapping[int, int]) -> str:
    """A kernel in which some inputs are read through the outputs that overwrite them.

    WebGPU does not allow a buffer that is written to be bound a second time.
    """
    for read, written in written_as.items():
        source = re.sub(rf"^@group\(0\) @binding\({read}\) .*\n", "", source, flags=re.MULTILINE)
        source = re.sub(rf"\barg{read}(?!\d)", f"arg{written}", source)
    return source


class Storage:
    """The buffers of one function.

    An argument packs narrow elements into words, which threads share and so write atomically.
    """

    def __init__(
        self,
        function: Function,
        arguments: Sequence[Buffer],
        scalars: Scalars,
        subscript: Callable[[Index], str],
    ) -> None:
        self._arguments, self._locals = arguments, function.locals
        self._scalars, self._subscript = scalars, subscript
        self._names = {buffer: f"arg{at}" for at, buffer in enumerate(arguments)}
        self._names |= {buffer: f"local{at}" for at, buffer in enumerate(function.locals)}
        self._widths: dict[object, set[int]] = {}
        self._written: set[Buffer] = set()
        loaded = set()
        for statement in walk(function.body):
            match statement:
                case Store(access):
                    self._written.add(access.buffer)
                case Define(attr=Access() as access):
                    loaded.add(access.buffer)
                case _:
                    continue
            self._widths.setdefault(self._kind(access.buffer), set()).add(access.width)
        self.reads_its_results = bool(loaded & self._written & {*arguments})

    def _kind(self, buffer: Buffer) -> object:
        """Arguments that may alias must have the same declaration; see `merge_aliases`."""
        return buffer if buffer in self._locals else (buffer.dtype, buffer.size)

    def _is_packed(self, buffer: Buffer) -> bool:
        return buffer.dtype.itemsize < WORD_BYTES and buffer not in self._locals

    def _lanes(self, buffer: Buffer) -> int:
        """Of the array's elements. They are vectors only if nothing ever touches part of one."""
        first, *others = self._widths.get(self._kind(buffer), {1})
        return 1 if others or self._is_packed(buffer) else first

    def type(self, dtype: DType, lanes: int) -> str:
        scalar = self._scalars.type(dtype)
        return scalar if lanes == 1 else f"vec{lanes}<{scalar}>"

    def bindings(self) -> Iterator[str]:
        """A line for each argument."""
        for at, buffer in enumerate(self._arguments):
            name, is_written = self._names[buffer], buffer in self._written
            element, reader = self.type(buffer.dtype, self._lanes(buffer)), ""
            if self._is_packed(buffer):
                element = "atomic<u32>" if is_written else "u32"
                word = f"atomicLoad(&{name}[at])" if is_written else f"{name}[at]"
                reader = f" fn {name}_word(at: i32) -> u32 {{ return {word}; }}"
            variable = f"var<storage, {'read_write' if is_written else 'read'}> {name}"
            yield f"@group(0) @binding({at}) {variable}: array<{element}>;{reader}"

    def arrays(self, space: Space) -> Iterator[str]:
        for buffer in (each for each in self._locals if each.space is space):
            lanes, scope = self._lanes(buffer), "<workgroup>" if space is Space.SHARED else ""
            array = f"array<{self.type(buffer.dtype, lanes)}, {max(1, buffer.size // lanes)}>"
            yield f"var{scope} {self._names[buffer]}: {array};"

    def _element(self, buffer: Buffer, index: Index) -> str:
        return f"{self._names[buffer]}[{self._subscript(index)}]"

    def _field(self, buffer: Buffer, index: Index) -> str:
        """The offset and the count of a packed element's bits in its word."""
        per_word, bits = WORD_BYTES // buffer.dtype.itemsize, 8 * buffer.dtype.itemsize
        return f"u32({self._subscript(index % per_word * bits)}), {bits}u"

    def load(self, access: Access) -> str:
        buffer, index, dtype = access.buffer, access.index, access.buffer.dtype
        if access.width > self._lanes(buffer):
            lanes = (self.load(Access(buffer, index + lane)) for lane in range(access.width))
            return f"{self.type(dtype, access.width)}({', '.join(lanes)})"
        if not self._is_packed(buffer):
            return self._element(buffer, index // access.width)
        at = self._subscript(index // (WORD_BYTES // dtype.itemsize))
        word, field = f"{self._names[buffer]}_word({at})", self._field(buffer, index)
        if dtype is DType.Bool:
            return f"extractBits({word}, {field}) != 0u"
        return f"extractBits({self._scalars.type(dtype)}({word}), {field})"

    def store(self, access: Access, name: str) -> str:
        buffer, index = access.buffer, access.index
        if self._is_packed(buffer):
            return self._store_packed(access, name)
        if access.width == self._lanes(buffer):
            return f"{self._element(buffer, index // access.width)} = {name}"
        lanes = range(access.width)
        return "; ".join(f"{self._element(buffer, index + at)} = {name}[{at}]" for at in lanes)

    def _store_packed(self, access: Access, name: str) -> str:
        buffer, index = access.buffer, access.index
        per_word, bits = WORD_BYTES // buffer.dtype.itemsize, 8 * buffer.dtype.itemsize
        if access.width == 1:
            word, field = self._element(buffer, index // per_word), self._field(buffer, index)
            ones, zeros = (f"insertBits({rest}, u32({name}), {field})" for rest in ("~0u", "0u"))
            return f"atomicAnd(&{word}, {ones}); atomicOr(&{word}, {zeros})"
        stores = []
        for first in range(0, access.width, per_word):
            word = "0u"
            for at in range(per_word):
                word = f"insertBits({word}, u32({name}[{first + at}]), {at * bits}u, {bits}u)"
            target = self._element(buffer, (index + first) // per_word)
            stores.append(f"atomicStore(&{target}, {word})")
        return "; ".join(stores)
