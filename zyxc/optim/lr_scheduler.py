"""Learning-rate schedules. Step one between replays; the frozen tape reads the new rate."""

import abc
import bisect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from zyxc.errors import DTypeError, ShapeError, TapeError
from zyxc.nn.arguments import require_between, require_sizes
from zyxc.nn.state import require_keys, require_mapping
from zyxc.optim.optimizer import Optimizer
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.recording import thread

__all__ = [
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "StepLR",
    "WarmupCosineLR",
]


class LRScheduler(abc.ABC):
    """Sets each group's rate to `rate_at(steps so far, the rate that it had at first)`."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(
                f"{type(self).__name__} takes an optimizer first, got {type(optimizer).__name__}"
            )
        self._require_no_tape()
        self.optimizer = optimizer
        self.base_lrs: list[float] = []
        self._go_to(0)

    @abc.abstractmethod
    def rate_at(self, step: int, base: float) -> float: ...

    def step(self) -> None:
        self._require_no_tape()
        self._go_to(self.last_epoch + 1)

    def get_last_lr(self) -> list[float]:
        return [group.learning_rate for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Tensor]:
        return {"last_epoch": Tensor(self.last_epoch), "base_lrs": Tensor(np.array(self.base_lrs))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._require_no_tape()
        require_mapping(state_dict)
        keys = ("last_epoch", "base_lrs")
        require_keys(
            [key for key in keys if key not in state_dict],
            [key for key in state_dict if key not in keys],
            "load what a schedule's state_dict() gave",
        )
        step, bases = (np.asarray(state_dict[key]) for key in keys)
        require_sizes("load_state_dict", 0, last_epoch=step.tolist())
        if bases.shape != (len(self.optimizer.param_groups),):
            raise ShapeError(
                f"load_state_dict: base_lrs has shape {bases.shape}, but the optimizer has "
                f"{len(self.optimizer.param_groups)} groups; build the groups as they were"
            )
        self._go_to(int(step), bases.tolist())

    def _go_to(self, step: int, bases: list[float] | None = None) -> None:
        groups, bases = self.optimizer.param_groups, bases or self.base_lrs
        bases = bases + [group.learning_rate for group in groups[len(bases) :]]
        rates = [self.rate_at(step, base) for base in bases]
        for rate in rates:
            require_between(self, 0, learning_rate=rate)
        for group, rate in zip(groups, rates, strict=True):
            group.learning_rate = rate
        self.last_epoch, self.base_lrs = step, bases

    def _require_no_tape(self) -> None:
        if thread.open:
            raise TapeError(
                f"{type(self).__name__} was used while a tape or @zyxc.jit was recording, so every "
                "replay would set the same rate. Make it and step it outside: the next replay "
                "reads the new rate."
            )


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(step)`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        if not callable(lr_lambda):
            raise DTypeError(f"LambdaLR takes one function of the step, got {lr_lambda!r}")
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def rate_at(self, step: int, base: float) -> float:
        return base * self.lr_lambda(step)


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        require_sizes(self, step_size=step_size)
        require_between(self, 0, gamma=gamma)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer)

    def rate_at(self, step: int, base: float) -> float:
        return base * self.gamma ** (step // self.step_size)


class ExponentialLR(StepLR):
    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        require_between(self, 0, gamma=gamma)
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer)

    def rate_at(self, step: int, base: float) -> float:
        return base * self.gamma ** bisect.bisect_right(self.milestones, step)


class LinearLR(LRScheduler):
    """A factor that moves evenly from `start_factor` to `end_factor`, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        require_between(self, 0, start_factor=start_factor, end_factor=end_factor)
        require_sizes(self, total_iters=total_iters)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def rate_at(self, step: int, base: float) -> float:
        done = min(step / self.total_iters, 1.0)
        return base * (self.start_factor * (1 - done) + self.end_factor * done)


class CosineAnnealingLR(LRScheduler):
    """Half a cosine down to `eta_min` in `T_max` steps. As in PyTorch, it then rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        require_sizes(self, T_max=T_max)
        require_between(self, 0, eta_min=eta_min)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer)

    def rate_at(self, step: int, base: float) -> float:
        return _cosine(base, self.eta_min, step / self.T_max)


class WarmupCosineLR(LRScheduler):
    """An even rise to the first rate, then half a cosine that ends at `total_steps` and stays."""

    def __init__(
        self, optimizer: Optimizer, warmup_steps: int, total_steps: int, eta_min: float = 0.0
    ) -> None:
        require_sizes(self, 0, warmup_steps=warmup_steps)
        require_sizes(self, warmup_steps + 1, total_steps=total_steps)
        require_between(self, 0, eta_min=eta_min)
        self.warmup_steps, self.total_steps, self.eta_min = warmup_steps, total_steps, eta_min
        super().__init__(optimizer)

    def rate_at(self, step: int, base: float) -> float:
        if step < self.warmup_steps:
            return base * (step + 1) / self.warmup_steps
        done = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return _cosine(base, self.eta_min, min(done, 1.0))


def _cosine(first: float, last: float, done: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * done)) / 2
