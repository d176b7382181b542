"""Facts about this machine's processor."""

import platform
import subprocess
from pathlib import Path

_USUAL_CACHE_BYTES = {1: 32 << 10, 2: 512 << 10}
_IDENTIFYING = ("model name", "cpu family", "model", "CPU implementer", "CPU part")


def model() -> str:
    """The chip, as exactly as the system names it."""
    if platform.system() == "Darwin":
        return _sysctl("machdep.cpu.brand_string") or platform.machine()
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return platform.machine()
    entries = (line.partition(":") for line in first.splitlines())
    fields = {key.strip(): value.strip() for key, _, value in entries}
    return " ".join(fields[key] for key in _IDENTIFYING if key in fields) or platform.machine()


def cache_bytes(level: int) -> int:
    """The size of one core's data cache."""
    try:
        for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
            found, kind, size = ((cache / n).read_text().strip() for n in ("level", "type", "size"))
            if found == str(level) and kind != "Instruction":
                return int(size.removesuffix("K")) << 10
    except (OSError, ValueError):
        pass
    return _USUAL_CACHE_BYTES[level]


def _sysctl(name: str) -> str:
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()
