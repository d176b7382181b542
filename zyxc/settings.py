"""The only place that reads settings, from the environment and the config file."""

import contextlib
import enum
import functools
import math
import os
import re
import shlex
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import platformdirs

from zyxc.errors import FormatError, SettingError
from zyxc.files import decode_text
from zyxc.machine import usable_cores

T = TypeVar("T")

VARIABLES = {
    "backend": "ZYXC_BACKEND",
    "cache": "ZYXC_CACHE",
    "cache_limit": "ZYXC_CACHE_LIMIT",
    "tune": "ZYXC_TUNE",
    "busy": "ZYXC_BUSY",
    "math": "ZYXC_MATH",
    "threads": "ZYXC_THREADS",
    "debug": "ZYXC_DEBUG",
    "cc": "CC",
}
MATH_MODES = ("strict", "fast")
BUSY_MODES = ("discard", "keep")
MAX_THREADS = 256
DEFAULT_CACHE_LIMIT = 2 << 30
_CONSULTED = (*VARIABLES.values(), "XDG_CONFIG_HOME")
_most_threads = ContextVar("most_threads", default=MAX_THREADS)
_math: ContextVar[str | None] = ContextVar("math", default=None)


class Debug(enum.IntFlag):
    """The bits of ZYXC_DEBUG."""

    DEVICES = 1
    TIMINGS = 2
    PLAN = 4
    LOOPS = 8
    SOURCE = 16


@dataclass(frozen=True)
class Settings:
    """What the user asked for, with defaults filled in."""

    backend: str | None
    cache: Path
    tune: float | None
    threads: int
    debug: Debug
    cc: str | None
    cache_limit: int = DEFAULT_CACHE_LIMIT  # bytes of binaries and plans
    math: str = "strict"
    busy: str = "discard"  # what becomes of times that were taken while the cores were contended

    def trace(self, topic: Debug, text: Callable[[], str]) -> None:
        """Print `text()` to standard error if ZYXC_DEBUG asks for `topic`."""
        if self.debug & topic:
            print(text(), file=sys.stderr)


def current() -> Settings:
    """The settings in force now: the environment, then the config file, then defaults."""
    return _resolve(tuple(map(os.environ.get, _CONSULTED)), _most_threads.get(), _math.get())


@contextlib.contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    """Lower the default number of threads, for this block and this thread."""
    token = _most_threads.set(count)
    try:
        yield
    finally:
        _most_threads.reset(token)


@contextlib.contextmanager
def using_math(mode: str | None) -> Iterator[None]:
    """Put a mode in the place of ZYXC_MATH, for this block and this thread."""
    token = _math.set(mode)
    try:
        yield
    finally:
        _math.reset(token)


def config_file() -> Path:
    return platformdirs.user_config_path("zyxc") / "config.toml"


def origins() -> dict[str, str]:
    """Where each setting that is not a default was made: a variable, or an entry of the file."""
    return {key: origin for key, (origin, _) in _given().items()}


def unknown_variables() -> list[str]:
    """Variables that look like settings but are none, and so are probably misspelt."""
    return sorted({name for name in os.environ if name.startswith("ZYXC_")} - {*_CONSULTED})


def seconds(value: object) -> float:
    """`value` as a tuning budget."""
    budget = float(str(value))
    if not 0 <= budget < math.inf:
        raise ValueError(value)
    return budget


@functools.lru_cache(maxsize=8)
def _resolve(environment: tuple[str | None, ...], most_threads: int, mode: str | None) -> Settings:
    """`environment` is only the key by which the result is kept."""
    given = _given()

    def read(key: str, parse: Callable[[str], T], valid: str = "text") -> T | None:
        if key not in given:
            return None
        origin, value = given[key]
        try:
            return parse(value)
        except (ValueError, RuntimeError):
            raise SettingError(f"{origin} is {value!r}; set it to {valid}") from None

    cache = read("cache", _folder, "the path of a folder")
    threads = read("threads", _between(1, MAX_THREADS), f"a count from 1 to {MAX_THREADS}")
    bits = "a sum of 1 (devices), 2 (timings), 4 (plan), 8 (loop IR) and 16 (source)"
    return Settings(
        backend=read("backend", str),
        cache=cache or platformdirs.user_cache_path("zyxc"),
        tune=read("tune", seconds, "a number of seconds, 0 or more"),
        threads=threads or min(usable_cores(), most_threads, MAX_THREADS),
        debug=Debug(read("debug", _between(0, sum(Debug)), bits) or 0),
        cc=read("cc", _command, "a compiler's command, quoted as in a shell"),
        cache_limit=read("cache_limit", _size, "a size such as 500M or 2G") or DEFAULT_CACHE_LIMIT,
        math=mode or read("math", _one_of(MATH_MODES), "strict or fast") or "strict",
        busy=read("busy", _one_of(BUSY_MODES), "discard or keep") or "discard",
    )


def _one_of(modes: tuple[str, ...]) -> Callable[[str], str]:
    return lambda text: modes[modes.index(text.lower())]


def _given() -> dict[str, tuple[str, str]]:
    """The origin and the text of each setting that the user made."""
    given = _read_config(config_file())
    for key, variable in VARIABLES.items():
        if text := os.environ.get(variable, "").strip():
            given[key] = (variable, text)
    return given


def _folder(text: str) -> Path:
    if "\0" in text:
        raise ValueError(text)
    return Path(text).expanduser().absolute()


def _size(text: str) -> int:
    parts = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.upper())
    nbytes = int(float(parts[1]) * 1024 ** " KMGT".index(parts[2] or " ")) if parts else 0
    if not nbytes:
        raise ValueError(text)
    return nbytes


def _command(text: str) -> str:
    if "\0" in text or not shlex.split(text):
        raise ValueError(text)
    return text


def _between(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not low <= int(text) <= high:
            raise ValueError(text)
        return int(text)

    return parse


def _read_config(path: Path) -> dict[str, tuple[str, str]]:
    try:
        entries = tomllib.loads(decode_text(path.read_bytes(), path))
        texts = {name: str(value) for name, value in entries.items()}  # Huge numbers have none.
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except FormatError as error:
        raise SettingError(str(error)) from None
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError(f"cannot read {path}: {error}; fix the file or remove it") from None
    given = {}
    for name, value in entries.items():
        key = name.lower().removeprefix("zyxc_")
        if key not in VARIABLES:
            raise SettingError(f"{path} sets {name!r}; the settings are {', '.join(VARIABLES)}")
        if key in given:
            raise SettingError(f"{path} sets {key} twice, the second time as {name}; remove one")
        if type(value) not in (str, int, float):
            raise SettingError(f"{name} in {path} is {value!r}; set it to a number or to text")
        if text := texts[name].strip():
            # The file holds for every working folder, so a relative path starts from its own.
            is_relative = key == "cache" and not text.startswith("~")
            given[key] = (f"{name} in {path}", str(path.parent / text) if is_relative else text)
    return given
