"""The cores and the memory that this process may use."""

import contextlib
import functools
import math
import os
import re
from pathlib import Path

from zyxc.launcher import launch

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_FACTS = Path("/proc/meminfo")


def usable_cores() -> int:
    own = shared = _cores_of(0)
    if (ranks := launch().ranks_on_host) > 1:
        # A launcher may have bound each rank to a share of its own cores already.
        with contextlib.suppress(OSError):
            shared = max(own, _cores_of(os.getppid()))
    return max(1, min(own, min([shared, *_core_quotas()]) // ranks))


@functools.cache
def usable_memory() -> int:
    """In bytes, swap included, were nothing else running."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory"):
        older = _CGROUPS / "memory" / group / "memory.limit_in_bytes"
        for file in (_CGROUPS / group / "memory.max", older):
            with contextlib.suppress(ValueError):
                limits.append(int(_text_of(file)))
    swap = re.search(r"SwapTotal: *(\d+) kB", _text_of(_MEMORY_FACTS))
    return min(limits) + (1024 * int(swap[1]) if swap else 0)


def _cores_of(process: int) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(process)) if affinity else os.cpu_count() or 1


def _core_quotas() -> list[int]:
    quotas = []
    for group in _control_groups("cpu"):
        older = [_CGROUPS / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([_CGROUPS / group / "cpu.max"], older):
            with contextlib.suppress(ValueError):
                quota, period = map(int, " ".join(map(_text_of, files)).split())
                quotas += [math.ceil(quota / period)] * (quota > 0)
    return quotas


def _control_groups(controller: str) -> set[Path]:
    """This process's own, and all above them."""
    line = rf"^\d+:(?:|.*\b{controller}\b.*):/(.*)$"
    groups = map(Path, ["", *re.findall(line, _text_of(_OWN_CGROUPS), re.MULTILINE)])
    return {above for own in groups for above in (own, *own.parents)}


def _text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
