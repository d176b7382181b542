"""The findings of `zyxc doctor`. Their layout is that of its JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import shlex
import shutil
import sqlite3
import tempfile
from pathlib import Path
from typing import TypedDict

import numpy as np

from zyxc import settings
from zyxc.autotune_db import Store, schema
from zyxc.backends.c import cpu
from zyxc.backends.c.toolchain import (
    INSTALL_BUNDLED,
    MissingCompiler,
    Toolchain,
    find_toolchain,
    installed,
)
from zyxc.backends.devices import BACKENDS, ON_HOST, backend_for, canonical_device
from zyxc.backends.gpu.platforms import spelled, survey
from zyxc.errors import BackendError, SettingError, ZyxcError
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.plan import Options, plan_for
from zyxc.settings import Settings

_FEATURES = {
    "sse2": "__SSE2__",
    "sse4.2": "__SSE4_2__",
    "avx": "__AVX__",
    "avx2": "__AVX2__",
    "fma": "__FMA__",
    "f16c": "__F16C__",
    "avx512f": "__AVX512F__",
    "avx512bw": "__AVX512BW__",
    "avx512dq": "__AVX512DQ__",
    "avx512vl": "__AVX512VL__",
    "avx512bf16": "__AVX512BF16__",
    "avx512fp16": "__AVX512FP16__",
    "neon": "__ARM_NEON",
    "fp16": "__ARM_FEATURE_FP16_VECTOR_ARITHMETIC",
    "bf16": "__ARM_FEATURE_BF16",
    "sve": "__ARM_FEATURE_SVE",
}
_INSTALLERS = {
    "apt-get": "sudo apt-get install gcc libc6-dev",
    "dnf": "sudo dnf install gcc",
    "pacman": "sudo pacman -S gcc",
    "apk": "sudo apk add gcc musl-dev",
    "xcode-select": "xcode-select --install",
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


class Backend(TypedDict):
    name: str
    default: bool
    devices: list[str]
    problem: str | None  # None if a small kernel ran and gave right values
    fix: str | None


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
    try:
        default = canonical_device(None)
    except BackendError as error:
        default = None
        checkup["problems"].append(str(error))
    checkup["settings"] = _settings(given)
    toolchain = None
    with contextlib.suppress(MissingCompiler):
        toolchain = find_toolchain(given.cc)
        features = [name for name, macro in _FEATURES.items() if toolchain.defines(macro)]
        checkup["cpu"]["features"] = features
    commands = [*filter(None, [given.cc]), *map(shlex.join, installed())]
    checkup["compilers"] = [_compiler(each, toolchain) for each in dict.fromkeys(commands)]
    for name, obstacle in _devices().items():
        if obstacle:
            checkup["unavailable"][name] = obstacle
            continue
        backend = _backend(name, name == default, given)
        checkup["backends"].append(backend)
        if backend["problem"]:
            fix = f"; {backend['fix']}" if backend["fix"] else ""
            kind = checkup["problems"] if backend["default"] else checkup["warnings"]
            kind.append(f"the {name} backend does not work: {backend['problem']}{fix}")
    _examine_cache(given.cache, checkup)
    return checkup


def _devices() -> dict[str, str]:
    """Each device, and each backend that has none with the reason for that."""
    found = {}
    for name in BACKENDS:
        if name in ON_HOST:
            found[name] = ""
        else:
            adapters, obstacle, _ = survey(name)
            found |= {spelled(name, at): obstacle for at in range(len(adapters) or 1)}
    return found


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


def _backend(name: str, is_default: bool, given: Settings) -> Backend:
    found = Backend(name=name, default=is_default, devices=[], problem=None, fix=None)
    # In an empty cache, the compiler has to do its work.
    with tempfile.TemporaryDirectory(prefix="zyxc-") as folder:
        scratch = dataclasses.replace(given, cache=Path(folder))
        try:
            backend = backend_for(name, scratch)
            found["devices"].append(backend.description if backend else f"NumPy {np.__version__}")
            _run_small_kernel(Options(name, 0.0, frozenset(), scratch))
        except MissingCompiler as error:
            found["problem"] = f"no usable C compiler ({error.cause})"
            found["fix"] = _compiler_fix(given)
        except (ZyxcError, OSError) as error:
            found["problem"] = " ".join(str(error).split())
            found["fix"] = _compiler_fix(given) if name == "c" else None
    return found


def _compiler_fix(given: Settings) -> str:
    if given.cc:
        return f"correct or remove {settings.origins()['cc']}"
    commands = [f"`{command}`" for tool, command in _INSTALLERS.items() if shutil.which(tool)]
    return "run " + " or ".join([*commands[:1], INSTALL_BUNDLED])


def _run_small_kernel(options: Options) -> None:
    """A product and a vector function, large enough for several threads."""
    values = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32) / 8
    left, right = (build.placeholder(slot, (128, 128), DType.F32) for slot in range(2))
    product = build.contract(left, "mk", right, "kn", "mn")
    runner = plan_for(Program.capture([left, right], [product.apply(Op.TANH)]), options).runner()
    for slot, array in enumerate(values):
        runner.bind(slot, array)
    error = np.abs(np.tanh(values[0].astype(np.float64) @ values[1]) - runner.run()[0]).max()
    if not error < 1e-5:
        raise BackendError(f"a small kernel gave values that are wrong by {error:.2g}")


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
