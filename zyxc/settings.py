"""The only place that reads the environment and the config file."""

import enum
import functools
import math
import os
import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import platformdirs

from zyxc.errors import SettingError

T = TypeVar("T")

_VARIABLES = {
    "backend": "ZYXC_BACKEND",
    "cache": "ZYXC_CACHE",
    "tune": "ZYXC_TUNE",
    "threads": "ZYXC_THREADS",
    "debug": "ZYXC_DEBUG",
    "cc": "CC",
}
MAX_THREADS = 256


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

    def trace(self, topic: Debug, text: Callable[[], str]) -> None:
        """Print `text()` to standard error if ZYXC_DEBUG asks for `topic`."""
        if self.debug & topic:
            print(text(), file=sys.stderr)


def current() -> Settings:
    """The settings in force now: the environment, then the config file, then defaults."""
    return _resolve(tuple(map(os.environ.get, _VARIABLES.values())))


def seconds(value: object) -> float:
    """`value` as a tuning budget."""
    budget = float(str(value))
    if not 0 <= budget < math.inf:
        raise ValueError(value)
    return budget


@functools.lru_cache(maxsize=8)
def _resolve(environment: tuple[str | None, ...]) -> Settings:
    given = _read_config(platformdirs.user_config_path("zyxc") / "config.toml")
    for (key, variable), text in zip(_VARIABLES.items(), environment, strict=True):
        if text and text.strip():
            given[key] = (variable, text.strip())

    def read(key: str, parse: Callable[[str], T], valid: str = "text") -> T | None:
        if key not in given:
            return None
        origin, value = given[key]
        try:
            return parse(value)
        except ValueError:
            raise SettingError(f"{origin} is {value!r}; set it to {valid}") from None

    cache = read("cache", lambda text: Path(text).expanduser().absolute())
    threads = read("threads", _between(1, MAX_THREADS), f"a count from 1 to {MAX_THREADS}")
    bits = "a sum of 1 (devices), 2 (timings), 4 (plan), 8 (loop IR) and 16 (source)"
    return Settings(
        backend=read("backend", str),
        cache=cache or platformdirs.user_cache_path("zyxc"),
        tune=read("tune", seconds, "a number of seconds, 0 or more"),
        threads=threads or _usable_cores(),
        debug=Debug(read("debug", _between(0, sum(Debug)), bits) or 0),
        cc=read("cc", str),
    )


def _between(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not low <= int(text) <= high:
            raise ValueError(text)
        return int(text)

    return parse


def _read_config(path: Path) -> dict[str, tuple[str, str]]:
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise SettingError(f"cannot read {path}: {error}; fix the file or remove it") from None
    given = {}
    for name, value in entries.items():
        key = name.lower().removeprefix("zyxc_")
        if key not in _VARIABLES:
            raise SettingError(f"{path} sets {name!r}; the settings are {', '.join(_VARIABLES)}")
        given[key] = (f"{name} in {path}", str(value))
    return given


def _usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min(cores, _cgroup_quota() or cores, MAX_THREADS))


def _cgroup_quota() -> int | None:
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return None
