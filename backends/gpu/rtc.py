"""What NVRTC and hipRTC have in common: their interface, and caching what they compile."""

import abc
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple

import msgspec

from zyxc import settings
from zyxc.backends.cache import Cache
from zyxc.backends.executable import Code
from zyxc.backends.gpu.driver import adopted_binary
from zyxc.backends.protocol import CompileError
from zyxc.errors import BackendError

_ERROR_COMPILATION = 6  # in both


class Image(NamedTuple):
    """What the driver loads as a module. If it is text, it ends in a zero byte."""

    symbol: str  # of the entry point, as C++ mangles it
    contents: bytes
    shared_bytes: int = 0  # that its launch must ask for
    hidden_pointers: int = 0  # that it takes after its arguments, and never uses


class RuntimeCompiler(abc.ABC):
    """It needs neither a GPU nor a driver."""

    name: ClassVar[str]  # which in lower case starts the names of its functions
    bindings: ClassVar[Any]

    def __init__(self, identity: object) -> None:
        """`identity` differs wherever an image could, but for the options."""
        self._identity = identity

    @abc.abstractmethod
    def _options(self, code: Code) -> list[str]: ...

    @abc.abstractmethod
    def _destroy(self, program: Any) -> None: ...

    @abc.abstractmethod
    def compiled(self, code: Code) -> tuple[Image, str]:
        """Compile without the cache. Returns the image, and the log or Triton's assembly."""

    def images(self, codes: Sequence[Code], cache: Cache) -> list[Image]:
        found = {code: self._stored(code, cache) for code in codes}
        missing = [code for code, image in found.items() if image is None]
        with ThreadPoolExecutor(settings.current().threads) as pool:
            built = zip(missing, pool.map(self.compiled, missing), strict=True)
            for code, (image, _) in built:
                cache.write(self._key(code), msgspec.msgpack.encode(image))
                found[code] = image
        return list(filter(None, map(found.get, codes)))

    def _key(self, code: Code) -> str:
        recipe = repr((code.digest, self._identity, self._options(code)))
        return f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.image"

    def _stored(self, code: Code, cache: Cache) -> Image | None:
        if code.library is not None:
            binary = adopted_binary(code, cache)
            return Image(code.symbol, binary.removeprefix("\N{BYTE ORDER MARK}".encode()) + b"\0")
        contents = cache.read(self._key(code))
        return msgspec.msgpack.decode(contents, type=Image) if contents else None

    def _run(self, code: Code, result: str, *more_options: str) -> tuple[Image, str]:
        """`result` is what to fetch, as the functions name it."""
        source, symbol = "\n".join([*(code.support or ()), code.source]), code.symbol.encode()
        options = [each.encode() for each in (*self._options(code), *more_options)]
        (program,) = self.call("CreateProgram", source.encode(), b"kernel.cu", 0, [], [])
        try:
            self.call("AddNameExpression", program, symbol)
            (status,) = self._function("CompileProgram")(program, len(options), options)
            log = self._fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace").strip()
            if status == _ERROR_COMPILATION:
                raise CompileError(f"{self.name} could not compile {code.symbol}:\n{log}")
            if status:
                raise BackendError(f"{self.name} failed with {status.name}: {log}")
            (lowered,) = self.call("GetLoweredName", program, symbol)
            return Image(lowered.decode(), self._fetch(result, program)), log
        finally:
            self._destroy(program)

    def _fetch(self, what: str, program: Any) -> bytes:
        (size,) = self.call(f"Get{what}Size", program)
        if buffer := bytearray(size):
            self.call(f"Get{what}", program, buffer)
        return bytes(buffer)

    @classmethod
    def _function(cls, name: str) -> Any:
        return getattr(cls.bindings, cls.name.lower() + name)

    @classmethod
    def call(cls, name: str, *arguments: object) -> list[Any]:
        status, *results = cls._function(name)(*arguments)
        if status:
            raise BackendError(f"{cls.name}'s {name} failed with {status.name}")
        return list(results)
