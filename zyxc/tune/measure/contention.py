"""Noticing that other processes take the cores while something is timed."""

import math
import resource
import time
from typing import NamedTuple

# A thread that shares its core is preempted every few milliseconds, and one that does not only by
# the system's housekeeping.
_PREEMPTIONS_PER_SECOND, _SPARE_PREEMPTIONS = 60, 6
_LEAST_SHARE = 0.88  # of the threads' time. On a desktop, preemptions are many but brief.
_MEMORY_SECONDS = 0.1  # A short timing is judged together with those just before it.


class Load(NamedTuple):
    """How often the system took a core from this process, and in how long."""

    preemptions: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    @classmethod
    def so_far(cls) -> "Load":
        preemptions = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
        return cls(preemptions, time.perf_counter(), time.process_time())

    def until_now(self) -> "Load":
        return Load(*(now - then for now, then in zip(self.so_far(), self, strict=True)))

    def followed_by(self, later: "Load") -> "Load":
        kept = math.exp(-later.seconds / _MEMORY_SECONDS)
        return Load(*(kept * old + new for old, new in zip(self, later, strict=True)))

    def is_contended(self, threads: int) -> bool:
        usual = _PREEMPTIONS_PER_SECOND * self.seconds * math.sqrt(threads)
        is_starved = self.cpu_seconds < _LEAST_SHARE * threads * self.seconds
        return is_starved and self.preemptions > _SPARE_PREEMPTIONS + usual
