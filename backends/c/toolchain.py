"""Finding the C compiler, learning what it can target here, and running it."""

import functools
import importlib.util
import platform
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from zyxc.backends.protocol import CompileError
from zyxc.errors import BackendError

_FLAGS = ("-shared", "-fPIC", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fwrapv")
_HOST_FLAGS = {"x86_64": ("-march=native", "-mprefer-vector-width=512")}
# GCC tunes for an old CPU when it does not know this one. Unless it allocates registers for each
# loop, it may spill in a microkernel to keep an epilogue's constants. Clang refuses both flags.
_GCC_FLAGS = {"x86_64": ("-mtune=generic", "-fira-region=all")}
_MACHINE_TROUBLE = ("No space left", "quota exceeded", "out of memory", "signal terminated")
INSTALL_BUNDLED = '`pip install ".[cc]"` in zyxc\'s folder'
_REMEDY = f"install gcc or clang, run {INSTALL_BUNDLED}, or point CC at a compiler"
_PROBE = """#if !__has_builtin(__builtin_shufflevector)
#error zyxc needs GCC 12, Clang 14 or newer
#endif
#if __FAST_MATH__ || __FINITE_MATH_ONLY__ || __ASSOCIATIVE_MATH__ || __NO_SIGNED_ZEROS__
#error fast-math flags would make results wrong, so take them out of CC
#endif
"""


class MissingCompiler(BackendError):
    cause = ""  # the message without its remedy


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    macros: str  # all that the compiler predefines for this machine: its version, and CPU features

    def defines(self, macro: str) -> bool:
        return f"#define {macro} " in self.macros

    @property
    def version(self) -> str:
        version = self.macros.partition('#define __VERSION__ "')[2].partition('"')[0]
        return version if self.defines("__clang__") else f"GCC {version}"

    def build(self, source: str, library: Path, *flags: str) -> None:
        command = [*self.command, *flags, "-x", "c", "-", "-o", str(library), "-lm"]
        result = subprocess.run(
            command, input=source, capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            cause = "\n".join(_errors_in(result.stderr)[:8]) or result.stderr[-2000:]
            is_machine = result.returncode < 0 or any(t in result.stderr for t in _MACHINE_TROUBLE)
            failure = BackendError if is_machine else CompileError
            raise failure(f"{self.command[0]} could not compile a kernel:\n{cause}")


def installed() -> list[list[str]]:
    """The commands of the compilers on this machine, the preferred one first."""
    commands = [[name] for name in ("cc", "gcc", "clang") if shutil.which(name)]
    if importlib.util.find_spec("ziglang"):
        commands.append([sys.executable, "-m", "ziglang", "cc"])
    return commands


@functools.cache
def find_toolchain(cc: str | None) -> Toolchain:
    """The compiler that CC names, else the first that works. Flags in CC override zyxc's own."""
    problems = []
    for words in [shlex.split(cc)] if cc else installed():
        own = [word for word in words if word.startswith(("-m", "-O", "-f")) and word != "-m"]
        command = (*words, *_FLAGS, *_HOST_FLAGS.get(platform.machine(), ()))
        try:
            probe = [*command, *own, "-dM", "-E", "-x", "c", "-"]
            result = subprocess.run(probe, input=_PROBE, capture_output=True, text=True, check=True)
            if "#define __clang__ " not in result.stdout:
                command += _GCC_FLAGS.get(platform.machine(), ())
            return Toolchain((*command, *own), "\n".join(sorted(result.stdout.splitlines())))
        except OSError as error:
            problems.append(f"{words[0]}: {error.strerror}")
        except subprocess.CalledProcessError as error:
            reason = next(iter(_errors_in(error.stderr)), "it failed")
            problems.append(f"{words[0]}: {reason}")
    cause = "; ".join(problems) or "none found"
    missing = MissingCompiler(f"no usable C compiler ({cause}); {_REMEDY}")
    missing.cause = cause
    raise missing


def _errors_in(output: str) -> list[str]:
    return [line for line in output.splitlines() if "error" in line]
