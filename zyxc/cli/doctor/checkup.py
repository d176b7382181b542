"""The findings of `zyxc doctor`. Their layout is that of its JSON."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import shlex
import shutil
import sqlite3
from pathlib import Path
from typing import TypedDict

from zyxc import settings
from zyxc.autotune_db import Store, schema
from zyxc.backends.c import cpu
from zyxc.backends.c.toolchain import MissingCompiler, Toolchain, find_toolchain, installed
from zyxc.cli.doctor.probes import Backend, Examiner
from zyxc.errors import BackendError, SettingError, ZyxcError
from zyxc.settings import Settings

_AVX512 = [f"avx512{part}" for part in ("f", "bw", "dq", "vl", "bf16", "fp16")]
_X86 = ["sse2", "sse4.2", "avx", "avx2", "fma", "f16c", *_AVX512]
# The macro that a compiler defines for each feature.
_FEATURES = {name: f"__{name.upper().replace('.', '_')}__" for name in _X86} | {
    "neon": "__ARM_NEON",
    "fp16": "__ARM_FEATURE_FP16_VECTOR_ARITHMETIC",
    "bf16": "__ARM_FEATURE_BF16",
    "sve": "__ARM_FEATURE_SVE",
}
_LITTLE_SPACE = 64 << 20


class Cpu(TypedDict):
    model: str
    features: list[str]  # that the compiler in use targets
    level1_bytes: int
    level2_bytes: int


class Compiler(TypedDict):
    command: str
    version: str | None
    used: bool
    problem: str | None


class Setting(TypedDict):
    value: str | float | None
    origin: str


class Cache(TypedDict):
    folder: str
    writable: bool
    free_bytes: int
    bytes: dict[str, int]  # of each file and folder in it


class Checkup(TypedDict):
    zyxc: str
    python: str
    system: str
    cpu: Cpu
    compilers: list[Compiler]
    backends: list[Backend]
    unavailable: dict[str, str]  # backends without a device, and why
    config_file: str
    config_file_exists: bool
    settings: dict[str, Setting]  # empty, like the compilers and backends, if one cannot be read
    cache: Cache | None
    warnings: list[str]
    problems: list[str]


def examine() -> Checkup:
    """Look at everything. It leaves the cache as it was."""
    checkup = Checkup(
        zyxc=_version(),
        python=platform.python_version(),
        system=f"{platform.system()} {platform.machine()}",
        cpu=Cpu(
            model=cpu.model(),
            features=[],
            level1_bytes=cpu.cache_bytes(1),
            level2_bytes=cpu.cache_bytes(2),
        ),
        compilers=[],
        backends=[],
        unavailable={},
        config_file=str(settings.config_file()),
        config_file_exists=os.path.exists(settings.config_file()),
        settings={},
        cache=None,
        warnings=[
            f"{name} is no setting; the settings are {', '.join(settings.VARIABLES.values())}"
            for name in settings.unknown_variables()
        ],
        problems=[],
    )
    try:
        given = settings.current()
    except SettingError as error:
        checkup["problems"].append(str(error))
        return checkup
    checkup["settings"] = _settings(given)
    toolchain = None
    with contextlib.suppress(MissingCompiler):
        toolchain = find_toolchain(given.cc)
        features = [name for name, macro in _FEATURES.items() if toolchain.defines(macro)]
        checkup["cpu"]["features"] = features
    commands = [*filter(None, [given.cc]), *map(shlex.join, installed())]
    checkup["compilers"] = [_compiler(each, toolchain) for each in dict.fromkeys(commands)]
    with contextlib.closing(Examiner(given)) as examiner:
        _examine_backends(examiner, checkup)
    _examine_cache(given.cache, checkup)
    return checkup


def _examine_backends(examiner: Examiner, checkup: Checkup) -> None:
    try:
        default = examiner.default_device()
    except BackendError as error:
        default = None
        checkup["problems"].append(str(error))
    for name, obstacle in examiner.devices().items():
        if obstacle:
            checkup["unavailable"][name] = obstacle
            continue
        backend = examiner.checked(name, name == default)
        checkup["backends"].append(backend)
        if backend["problem"]:
            fix = f"; {backend['fix']}" if backend["fix"] else ""
            kind = checkup["problems"] if backend["default"] else checkup["warnings"]
            kind.append(f"the {name} backend does not work: {backend['problem']}{fix}")


def _version() -> str:
    try:
        return importlib.metadata.version("zyxc")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _settings(given: Settings) -> dict[str, Setting]:
    origins = settings.origins()
    values = dataclasses.asdict(given)
    values.update(cache=str(given.cache), debug=int(given.debug))
    return {
        name: Setting(value=value, origin=origins.get(name, "default"))
        for name, value in values.items()
    }


def _compiler(command: str, used: Toolchain | None) -> Compiler:
    try:
        toolchain = find_toolchain(command)
    except MissingCompiler as error:
        return Compiler(command=command, version=None, used=False, problem=error.cause)
    return Compiler(
        command=command, version=toolchain.version, used=toolchain == used, problem=None
    )


def _examine_cache(folder: Path, checkup: Checkup) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    cache = checkup["cache"] = Cache(
        folder=str(folder),
        writable=nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK),
        free_bytes=shutil.disk_usage(nearest).free,
        bytes={},
    )
    elsewhere = "set ZYXC_CACHE to a folder that can be written"
    if not nearest.is_dir():
        checkup["problems"].append(f"the cache cannot be made, as {nearest} is a file; {elsewhere}")
        return
    if not cache["writable"]:
        checkup["warnings"].append(f"the cache is read-only, so nothing new is kept; {elsewhere}")
    elif cache["free_bytes"] < _LITTLE_SPACE:
        checkup["warnings"].append("the cache's disk is nearly full; free some space")
    with contextlib.suppress(OSError):
        cache["bytes"] = {path.name: _bytes_in(path) for path in sorted(folder.iterdir())}
    if problem := _database_problem(folder):
        checkup["problems"].append(problem)


def _bytes_in(path: Path) -> int:
    total = 0
    for each in (path, *path.rglob("*")):
        with contextlib.suppress(OSError):  # Another process may evict it meanwhile.
            total += each.stat().st_size if each.is_file() else 0
    return total


def _database_problem(folder: Path) -> str | None:
    path = Store(folder).path
    if not os.path.exists(path):
        return None
    try:
        uri = f"{path.as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            schema.version_of(connection, path)
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except ZyxcError as error:
        return str(error)
    except sqlite3.Error as error:
        verdict = str(error)
    if verdict == "ok":
        return None
    return f"{path} cannot be read ({' '.join(verdict.split())}); move it away to start a new one"
