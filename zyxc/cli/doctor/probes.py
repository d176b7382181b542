"""How `zyxc doctor` finds and tries devices."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict, TypeVar

from zyxc import settings
from zyxc.backends.c.toolchain import INSTALL_BUNDLED, MissingCompiler
from zyxc.backends.devices import BACKENDS, HOST, ON_HOST, canonical_device
from zyxc.backends.gpu.platforms import device_name, survey
from zyxc.errors import BackendError, ZyxcError
from zyxc.plan.self_test import description_of, run_small_kernel, within
from zyxc.settings import Settings
from zyxc.tune.measure.worker import Worker, WorkerDied, WorkerUnavailable

T = TypeVar("T")

_INSTALLERS = {
    "apt-get": "sudo apt-get install gcc libc6-dev",
    "dnf": "sudo dnf install gcc",
    "pacman": "sudo pacman -S gcc",
    "apk": "sudo apk add gcc musl-dev",
    "xcode-select": "xcode-select --install",
}
_PATIENCE_SECONDS = 120.0
_DRIVER_FIX = "repair or update the driver, or set ZYXC_BACKEND=c"


class Backend(TypedDict):
    name: str
    default: bool
    devices: list[str]
    problem: str | None  # None if a small kernel ran and gave right values
    fix: str | None


class _DriverFailed(BackendError):
    """It ended its process, or never answered."""


class Examiner:
    """GPUs' drivers are called in another process, so that one that crashes is only a finding."""

    def __init__(self, given: Settings) -> None:
        self._given, self._worker = given, Worker()

    def close(self) -> None:
        self._worker.stop()

    def default_device(self) -> str:
        try:
            return self._call(self._given.backend, canonical_device, None)
        except _DriverFailed as error:
            raise BackendError(f"no default device was found: {error}; {_DRIVER_FIX}") from None

    def devices(self) -> dict[str, str]:
        """Each device, and each backend that has none with the reason for that."""
        found = {}
        for name in BACKENDS:
            if name in ON_HOST:
                found[name] = ""
                continue
            try:
                adapters, obstacle, _ = self._call(name, survey, name)
            except _DriverFailed as error:
                adapters, obstacle = [], f"{error}; {_DRIVER_FIX}"
            found |= {device_name(name, at): obstacle for at in range(len(adapters) or 1)}
        return found

    def checked(self, device: str, is_default: bool) -> Backend:
        found = Backend(name=device, default=is_default, devices=[], problem=None, fix=None)
        # In an empty cache, the compiler has to do its work.
        with tempfile.TemporaryDirectory(prefix="zyxc-") as folder:
            scratch = dataclasses.replace(self._given, cache=Path(folder))
            try:
                found["devices"].append(self._call(device, description_of, device, scratch))
                self._call(device, run_small_kernel, device, scratch)
            except MissingCompiler as error:
                found["problem"] = f"no usable C compiler ({error.cause})"
                found["fix"] = _compiler_fix(self._given)
            except _DriverFailed as error:
                found["problem"], found["fix"] = str(error), _DRIVER_FIX
            except (ZyxcError, OSError) as error:
                found["problem"] = " ".join(str(error).split())
                found["fix"] = _compiler_fix(self._given) if device == HOST else None
        return found

    def _call(self, device: str | None, function: Callable[..., T], *arguments: object) -> T:
        if device in ON_HOST:
            return function(*arguments)
        try:
            return self._worker.call(within, _PATIENCE_SECONDS, function, *arguments)
        except WorkerUnavailable:
            return function(*arguments)
        except WorkerDied as died:
            if died.timed_out:
                raise _DriverFailed(f"a driver gave no answer in {_PATIENCE_SECONDS:g} s") from None
            raise _DriverFailed(f"a driver crashed ({died})") from None


def _compiler_fix(given: Settings) -> str:
    if given.cc:
        return f"correct or remove {settings.origins()['cc']}"
    commands = [f"`{command}`" for tool, command in _INSTALLERS.items() if shutil.which(tool)]
    return "run " + " or ".join([*commands[:1], INSTALL_BUNDLED])
