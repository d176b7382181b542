"""The cores and the memory that this process may use."""

import contextlib
import functools
import itertools
import math
import os
import re
from pathlib import Path

from zyxc.launcher import launch

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_FACTS = Path("/proc/meminfo")


def usable_cores() -> int:
    job = launch()
    own = shared = _cores_of(0)
    if job.cores_per_rank:
        shared = job.cores_per_rank * job.ranks_on_host
    elif job.ranks_on_host > 1:
        # A launcher may have bound each rank to a share of its own cores already.
        with contextlib.suppress(OSError):
            shared = max(own, _cores_of(job.process() or 0))
    return max(1, min(own, min([shared, *_core_quotas()]) // job.ranks_on_host))


@functools.cache
def usable_memory() -> int:
    """In bytes, swap included, were nothing else running."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = _limited(installed, "memory.max", "memory.limit_in_bytes")
    total_swap = re.search(r"SwapTotal: *(\d+) kB", _text_of(_MEMORY_FACTS))
    swap = _limited(1024 * int(total_swap[1]) if total_swap else 0, "memory.swap.max")
    return _limited(memory + swap, "memory.memsw.limit_in_bytes")


def _limited(nbytes: int, *files: str) -> int:
    """At most what these files allow in any control group of this process, of version 1 or 2."""
    roots = _CGROUPS, _CGROUPS / "memory"
    for root, group, file in itertools.product(roots, _control_groups("memory"), files):
        with contextlib.suppress(ValueError):
            nbytes = min(nbytes, int(_text_of(root / group / file)))
    return nbytes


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
