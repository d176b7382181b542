"""Kernel generators. One lowers a fused op, picks its templates and applies a schedule."""

import abc
import functools
from typing import NamedTuple

from zyxc.kernel.ir.loops import LoopKernel
from zyxc.kernel.lower.fused_op import FusedOp, Lowered, arguments_of
from zyxc.kernel.lower.trimming import bind_computed
from zyxc.kernel.template import LoopModule, Schedule, Template


class Allowed(NamedTuple):
    """What a freeze lets its generators do."""

    disable: frozenset[str] = frozenset()
    is_fast: bool = False  # in math
    has_low_precision: bool = False
    may_flush_bf16: bool = True


class Unsupported(Exception):
    """A generator cannot write this fused op. Its text, if any, names what it cannot take."""


class Generator(abc.ABC):
    """One way to write a fused op's kernel. It lowers nothing until it is asked for something."""

    name = ""  # for `disable`, unless it is the backend's first
    is_library = False

    def __init__(self, fused_op: FusedOp) -> None:
        self.fused_op = fused_op

    @abc.abstractmethod
    def _lower(self) -> Lowered:
        """For a fused op that is not tiled."""

    @abc.abstractmethod
    def _templates(self) -> list[Template]:
        """In the order that they run. A schedule is the last one's; others get their defaults."""

    @functools.cached_property
    def lowered(self) -> Lowered:
        return Lowered(arguments_of(self.fused_op), ()) if self.fused_op.is_tiled else self._lower()

    @functools.cached_property
    def templates(self) -> list[Template]:
        return self._templates()

    @property
    def template(self) -> Template:
        return self.templates[-1]

    @functools.cached_property
    def obstacle(self) -> str | None:
        """What it cannot take, or None if it can write the kernel."""
        try:
            return None if self.template.default_schedules else ""
        except Unsupported as error:
            return str(error)

    @property
    def is_applicable(self) -> bool:
        return self.obstacle is None

    def seconds(self, schedule: Schedule) -> float:
        before = sum(template.seconds(template.default) for template in self.templates[:-1])
        return before + self.template.seconds(schedule)

    def kernel(self, schedule: Schedule) -> LoopKernel:
        module = LoopModule()
        for template in self.templates[:-1]:
            template.build_default(module)
        self.template.build(schedule, module)
        for function in dict.fromkeys(module.functions) if self.fused_op.program.sizes else ():
            bind_computed(function)
        return LoopKernel((*self.lowered.arguments, *module.workspaces), tuple(module.functions))
