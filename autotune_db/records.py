"""The record types of the database. Each record includes its kernel and its device."""

import enum
import math
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, TypeAlias

from msgspec import Meta

from zyxc.serialization import Count, Int64, Text

MOST_SECONDS = 1e15
Seconds = Annotated[float, Meta(ge=0, le=MOST_SECONDS)]
Timing = Annotated[float, Meta(gt=0, le=MOST_SECONDS)]


class Verdict(enum.Enum):
    """The values are stored, so they never change."""

    OK = "ok"
    UNCOMPILED = "did not compile"
    WRONG = "gave wrong values"
    OUT_OF_BOUNDS = "wrote outside its outputs"
    CHANGED_INPUT = "wrote into its inputs"
    CRASHED = "crashed"
    HUNG = "hung"


@dataclass(frozen=True)
class Device:
    fingerprint: Text
    backend: Text
    description: Text


@dataclass(frozen=True)
class Kernel:
    key: Text
    family: Text
    sizes: tuple[Count, ...]
    description: Text


@dataclass(frozen=True)
class Trial:
    kernel: Kernel
    device: Device
    schedule: Mapping[Text, Int64]  # untrusted: canonicalize it before use
    origin: Text  # what proposed the schedule
    verdict: Verdict
    detail: Text = ""
    seconds: Timing | None = None  # comparable among the trials of one kernel on one device
    samples: tuple[Seconds, ...] = ()  # raw timings
    finished: Seconds = field(default_factory=time.time)
    identity: Text = field(default_factory=lambda: uuid.uuid4().hex)
    code: Text = ""  # a digest of the code that was tried; empty if that is unknown
    estimate: Timing | None = None  # the cost model's seconds, if it may be fitted to this trial

    @property
    def reason(self) -> str:
        return f"{self.verdict.value}: {self.detail}" if self.detail else self.verdict.value


class Residual(NamedTuple):
    """The part of a trial that the cost model is fitted to."""

    kernel: Text
    family: Text
    schedule: Mapping[Text, Int64]
    seconds: Timing
    estimate: Timing

    @property
    def error(self) -> float:
        return math.log(self.seconds) - math.log(self.estimate)


@dataclass(frozen=True)
class Outcome:
    """A plan as keys only. To use it, the planner has to find the same candidates again."""

    choices: tuple[Text, ...]  # in the order of the plan
    times: Mapping[Text, Timing]  # of its measured kernels, by key
    offers: Mapping[Text, bool]  # the patterns' kernels by key, and whether each was a candidate
    seconds: Seconds | None  # if the plan was timed whole
    greedy_seconds: Seconds | None
    # By key, and untrusted: the schedules that were not the fastest on record.
    schedules: Mapping[Text, Mapping[Text, Int64]] = field(default_factory=dict)
    overruled: Mapping[Text, Seconds] = field(default_factory=dict)  # the fastest times of those


@dataclass(frozen=True)
class Search:
    """A search of a whole program that ran to its end."""

    program: Text
    device: Device
    effort: Seconds  # its time budget, plus those of the searches that it resumed
    outcome: Outcome
    finished: Seconds = field(default_factory=time.time)
    identity: Text = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def rank(self) -> tuple[float, float]:
        return self.effort, self.finished


Record: TypeAlias = Trial | Search
