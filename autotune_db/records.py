"""The rows of the database. A record with its kernel and its device stands on its own."""

import enum
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


class Verdict(enum.Enum):
    """The values are stored, so they never change."""

    OK = "ok"
    UNCOMPILED = "did not compile"
    WRONG = "gave wrong values"
    OUT_OF_BOUNDS = "wrote outside its outputs"
    CHANGED_INPUT = "wrote into its inputs"
    CRASHED = "crashed"
    HUNG = "hung"


class Device(NamedTuple):
    fingerprint: str
    backend: str
    description: str


class Kernel(NamedTuple):
    key: str
    family: str
    sizes: tuple[int, ...]
    description: str


@dataclass(frozen=True)
class Trial:
    kernel: Kernel
    device: Device
    schedule: Mapping[str, object]  # from anywhere, so to be checked before use
    origin: str  # what proposed the schedule
    verdict: Verdict
    detail: str = ""
    seconds: float | None = None  # comparable among the trials of one kernel on one device
    samples: tuple[float, ...] = ()  # as the clock gave them
    finished: float = field(default_factory=time.time)
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def reason(self) -> str:
        return f"{self.verdict.value}: {self.detail}" if self.detail else self.verdict.value


class Outcome(NamedTuple):
    """A plan by name only. The planner has to find the same candidates again to use it."""

    choices: tuple[str, ...]  # in the order of the plan
    times: Mapping[str, float]  # of its measured kernels, by key
    offers: Mapping[str, bool]  # the patterns' kernels by key, and whether each was a candidate
    seconds: float | None  # if the plan was timed whole
    greedy_seconds: float | None


@dataclass(frozen=True)
class Search:
    """A search of a whole program that ran to its end."""

    program: str
    device: Device
    effort: float  # the seconds that it was allowed, with those of the searches that it resumed
    outcome: Outcome
    finished: float = field(default_factory=time.time)
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def rank(self) -> tuple[float, float]:
        return self.effort, self.finished


Record: TypeAlias = Trial | Search
