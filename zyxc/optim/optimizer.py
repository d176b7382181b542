"""What all optimizers share: groups, state for each parameter, and saving both."""

import abc
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np

from zyxc.errors import DTypeError, SettingError, ShapeError
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.host.memory import copied
from zyxc.graph.node import Node, type_text
from zyxc.interrupts import uninterrupted
from zyxc.optim.groups import RATE, RATE_NAMES, Options, ParameterGroup
from zyxc.optim.saved import MEMBERSHIP, Saved, parsed, setting_key, state_key
from zyxc.tensor.handle import as_state, assign_new, from_array, node_of, original, view_of
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.subroutine import Subroutine
from zyxc.tensor.tracing.tape import tensors_in
from zyxc.tensor.unused_gradient import UnusedGradient

Groups: TypeAlias = Iterable[Mapping[str, Any]]
Moments: TypeAlias = dict[str, Tensor]

STEP = "step"


@dataclass
class _Slot:
    """The state of one parameter."""

    parameter: Tensor
    group: ParameterGroup
    moments: Moments
    # Parameters that are first updated together count their steps in one vector. Each keeps its
    # own count, and yet one kernel works out the bias corrections of all.
    steps: Tensor | None
    place: int
    subroutine: Subroutine = field(default_factory=Subroutine)


class Optimizer(abc.ABC):
    """Parameters are numbered in the order that `update` first meets them."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Show zyxc's spelling to those who write PyTorch's."""
        rate = args[0] if args else kwargs.get(RATE, 0.0)
        is_own = cls.__init__.__module__.startswith("zyxc.")
        if is_own and (
            not isinstance(rate, int | float | np.number) or {"lr", "params"} & {*kwargs}
        ):
            raise DTypeError(
                f"{cls.__name__} takes the learning rate first, and no parameters; write "
                f"optimizer = {cls.__name__}(learning_rate={kwargs.get('lr', 1e-3)!r}), and then "
                "optimizer.update(model, gradients)"
            )
        return super().__new__(cls)

    def __init__(self, learning_rate: float, param_groups: Groups, **options: Any) -> None:
        self._default = ParameterGroup([], learning_rate, self._checked(options), False)
        self._groups: list[ParameterGroup] = []
        self._slots: list[_Slot] = []
        self._waiting: dict[int, Saved] = {}  # loaded for parameters not yet met
        for group in param_groups:
            self.add_param_group(group)
        self._groups.append(self._default)

    @abc.abstractmethod
    def _checked(self, options: Options) -> Options:
        """`options` as plain Python values, if they are valid."""

    @abc.abstractmethod
    def _state_names(self, options: Options) -> Sequence[str]:
        """The moments that a parameter needs, and `STEP` if it needs a count."""

    def _factors(self, options: Options, rate: Tensor, step: Tensor | None) -> Sequence[Tensor]:
        """The work on scalars, which is done once for all parameters."""
        return [rate]

    @abc.abstractmethod
    def _stepped(
        self, options: Options, value: Tensor, gradient: Tensor, moments: Moments, *factors: Tensor
    ) -> Tensor:
        """The parameter's next value. The entries of `moments` are replaced by theirs."""

    @property
    def learning_rate(self) -> float:
        """The rate of every group that was not given its own. The next replay sees a new one."""
        return float(self._default.learning_rate)

    @learning_rate.setter
    def learning_rate(self, rate: float | Tensor) -> None:
        for group in self._groups:
            if not group._has_own_rate:
                group.learning_rate = rate

    @property
    def param_groups(self) -> Sequence[ParameterGroup]:
        """The groups given at first, the group of all other parameters, then any added later."""
        return tuple(self._groups)

    def __getattr__(self, name: str) -> Any:
        if "_default" not in vars(self) or name not in ("lr", *self._default._options):
            message = f"{type(self).__name__} has no attribute {name!r}"
            if name in ("step", "zero_grad"):
                message += "; call update(model, tape.gradient(loss, model)) instead"
            raise AttributeError(message)
        return self._default[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if "_default" in vars(self) and name in self._default._options:
            self._default[name] = value  # which refuses
        super().__setattr__("learning_rate" if name == "lr" else name, value)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Give `param_group["params"]`, a module or tensors, their own rate or other options."""
        known = ["params", *RATE_NAMES, *self._default._options]
        keys = list(param_group) if isinstance(param_group, Mapping) else []
        if "params" not in keys or not set(keys) <= set(known):
            raise SettingError(
                f"a parameter group of {type(self).__name__} is a dict with 'params' and any of "
                f"{', '.join(known[1:])}; got {keys or type(param_group).__name__}"
            )
        parameters = tensors_in(param_group["params"], "add_param_group")
        taken = {id(tensor) for group in self._groups for tensor in group._parameters}
        taken |= {id(slot.parameter) for slot in self._slots}
        for tensor in parameters:
            if id(tensor) in taken:
                raise SettingError(
                    f"a parameter {type_text(tensor.shape, tensor.dtype)} is already in a group "
                    "or has been updated; put each in one group, before its first update"
                )
        rates = [param_group[name] for name in RATE_NAMES if name in param_group]
        options = {name: param_group.get(name, was) for name, was in self._default._options.items()}
        rate = rates[0] if rates else self.learning_rate
        self._groups.append(ParameterGroup(parameters, rate, self._checked(options), bool(rates)))

    def update(self, parameters: Any, gradients: Sequence[Tensor | None]) -> None:
        """Take one step on a module or a list of tensors.

        A tensor is left alone if it is fixed, its gradient is None, or the loss did not use it.
        """
        pairs = [pair for pair in _paired(parameters, gradients) if pair[0].requires_grad]
        slots = self._slots_of([original(parameter) for parameter, _ in pairs])
        vectors = {id(slot.steps): slot.steps for slot in slots if slot.steps is not None}
        counts = {key: _advanced(steps, slots) for key, steps in vectors.items()}
        stored = dict(counts)
        assigns: list[tuple[Tensor, Node]] = []
        shared: dict[tuple[int, int, DType], Sequence[Tensor]] = {}
        for slot, (parameter, gradient) in zip(slots, pairs, strict=True):
            options, dtype = slot.group._options, parameter.dtype.accumulator
            key = id(slot.group), id(slot.steps), dtype
            if key not in shared:
                step = None if slot.steps is None else counts[id(slot.steps)].to(dtype)
                shared[key] = self._factors(options, slot.group._rate.to(dtype), step)
            step_of = functools.partial(self._next_values, slot)
            moments = slot.moments.values()
            values = slot.subroutine.call(step_of, parameter, gradient, *moments, *shared[key])
            targets = parameter, *moments
            if isinstance(gradient, UnusedGradient):
                is_used = gradient._is_used()
                pairs_of_values = zip(map(view_of, values), targets, strict=True)
                values = [node_of(new.where(is_used, old)) for new, old in pairs_of_values]
                if slot.steps is not None:
                    is_skipped = (Tensor.arange(len(slot.steps)) == slot.place) & ~is_used
                    stored[id(slot.steps)] -= is_skipped.long()
            assigns += zip(targets, values, strict=True)
        assigns += ((steps, node_of(stored[key])) for key, steps in vectors.items())
        uninterrupted(_assign_all, assigns)

    def _next_values(
        self, slot: _Slot, parameter: Tensor, gradient: Tensor, *rest: Tensor
    ) -> list[Tensor]:
        """Of the parameter and of its moments. `rest` is those moments, then the factors."""
        options, dtype = slot.group._options, parameter.dtype.accumulator
        moments = dict(zip(slot.moments, rest, strict=False))
        factors = [each[slot.place] if each.ndim else each for each in rest[len(moments) :]]
        gradient = -gradient if options["maximize"] else gradient
        value = self._stepped(
            options, _as(parameter, dtype), _as(gradient, dtype), moments, *factors
        )
        return [_as(value, parameter.dtype), *moments.values()]

    def _slots_of(self, parameters: list[Tensor]) -> list[_Slot]:
        slots = {id(slot.parameter): slot for slot in self._slots}
        if new := [parameter for parameter in parameters if id(parameter) not in slots]:
            slots |= {id(slot.parameter): slot for slot in self._enrolled(new)}
        return [slots[id(parameter)] for parameter in parameters]

    def _enrolled(self, parameters: list[Tensor]) -> list[_Slot]:
        """Slots for new parameters, starting from zeros or from what was loaded for them."""
        groups = {id(tensor): group for group in self._groups for tensor in group._parameters}
        counted: list[_Slot] = []
        slots, counts = [], []
        for number, parameter in enumerate(parameters, len(self._slots)):
            group = groups.get(id(parameter), self._default)
            saved = self._waiting.get(number)
            start = self._start("update", number, parameter, group, saved)
            step = start.pop(STEP, None)
            device = parameter._node.device
            moments = {name: as_state(from_array(array, device)) for name, array in start.items()}
            slots.append(_Slot(parameter, group, moments, None, len(counted)))
            if step is not None:
                counted.append(slots[-1])
                counts.append(step)
        steps = as_state(from_array(np.array(counts, np.int64)))
        for slot in counted:
            slot.steps = steps
        self._slots += slots
        self._waiting = {n: saved for n, saved in self._waiting.items() if n >= len(self._slots)}
        return slots

    def _start(
        self,
        caller: str,
        number: int,
        parameter: Tensor,
        group: ParameterGroup,
        saved: Saved | None,
    ) -> dict[str, Array]:
        """New arrays for the state of a parameter: those saved if there are any, else zeros."""
        if saved and self._groups[saved.group] is not group:
            raise SettingError(
                f"{caller}: parameter {number} was saved in group {saved.group}, but is now in "
                f"group {self._groups.index(group)}; build the groups as they were"
            )
        arrays = {}
        for name in self._state_names(group._options):
            shape = () if name == STEP else parameter.shape
            array = saved.arrays[name] if saved else np.broadcast_to(0, shape)
            if array.shape != shape:
                raise ShapeError(
                    f"{caller}: the loaded state.{number}.{name} has shape {array.shape}, but "
                    f"parameter {number} needs {shape}; update the parameters that it was saved "
                    "for, in the same order"
                )
            arrays[name] = copied(array, DType.I64 if name == STEP else parameter.dtype.accumulator)
        return arrays

    def state_dict(self) -> dict[str, Tensor]:
        """Rates, options, moments and step counts as they are now, ready for `save_weights`."""
        state = {}
        for number, group in enumerate(self._groups):
            state[setting_key(number, RATE)] = Tensor(group._rate)
            for name, value in group._options.items():
                state[setting_key(number, name)] = Tensor(np.asarray(value))
        membership = [self._groups.index(slot.group) for slot in self._slots]
        for number, slot in enumerate(self._slots):
            if slot.steps is not None:
                state[state_key(number, STEP)] = slot.steps[slot.place]
            state |= {state_key(number, name): Tensor(t) for name, t in slot.moments.items()}
        for number, saved in self._waiting.items():
            membership.append(saved.group)
            state |= {state_key(number, name): Tensor(a) for name, a in saved.arrays.items()}
        return {MEMBERSHIP: Tensor(membership, DType.I64), **state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take up a saved state, before or after any update or freeze, or raise and take none."""
        current = [group._options for group in self._groups]
        rates, options, saved = parsed(state_dict, current, self._checked, self._state_names)
        for was, now in zip(current, options, strict=True):
            if self._slots and (name := next((n for n in was if was[n] != now[n]), None)):
                raise SettingError(
                    f"load_state_dict: {name} was saved as {now[name]}, but this optimizer has "
                    f"already been used with {was[name]}; build it with the saved value, or load "
                    "before the first update"
                )
        starts = [
            self._start("load_state_dict", n, slot.parameter, slot.group, saved.get(n))
            for n, slot in enumerate(self._slots)
        ]
        for group, rate, settings in zip(self._groups, rates, options, strict=True):
            group.learning_rate = rate
            group._options.update(settings)
        counts: dict[int, tuple[Tensor, list[Array]]] = {}
        for slot, start in zip(self._slots, starts, strict=True):
            for name, moment in slot.moments.items():
                moment.assign(from_array(start[name], moment._node.device))
            if slot.steps is not None:
                counts.setdefault(id(slot.steps), (slot.steps, []))[1].append(start[STEP])
        for steps, values in counts.values():
            steps.assign(np.array(values))
        self._waiting = {n: state for n, state in saved.items() if n >= len(self._slots)}


def _paired(parameters: Any, gradients: Any) -> list[tuple[Tensor, Tensor]]:
    """Each parameter that has a gradient, once, with that gradient."""
    tensors = tensors_in(parameters, "update")
    if isinstance(gradients, Tensor):
        gradients = [gradients]
    if not isinstance(gradients, Iterable) or hasattr(gradients, "keys"):
        raise DTypeError(
            f"update takes a list of gradients, got {type(gradients).__name__}; "
            "pass what tape.gradient(loss, model) returns"
        )
    gradients = list(gradients)
    if len(gradients) != len(tensors):
        raise ShapeError(
            f"update needs one gradient for each of the {len(tensors)} parameters, got "
            f"{len(gradients)}; give tape.gradient and update the same module or list"
        )
    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    for at, (tensor, gradient) in enumerate(zip(tensors, gradients, strict=True)):
        if gradient is None:
            continue
        if not isinstance(gradient, Tensor):
            gradient = Tensor(gradient)
        is_float = tensor.dtype.is_float and gradient.dtype.is_float
        if gradient.shape != tensor.shape or not is_float:
            raise (ShapeError if is_float else DTypeError)(
                f"update: parameter {at} is {type_text(tensor.shape, tensor.dtype)} and its "
                f"gradient is {type_text(gradient.shape, gradient.dtype)}; both must be floats of "
                "one shape, so give the gradients in the order of the parameters"
            )
        pairs.setdefault(id(tensor), (tensor, gradient))
    return list(pairs.values())


def _advanced(steps: Tensor, slots: list[_Slot]) -> Tensor:
    """A vector of step counts, once `slots` have taken a step."""
    taken = np.zeros(steps.shape, np.int64)
    taken[[slot.place for slot in slots if slot.steps is steps]] = 1
    return steps + (1 if taken.all() else Tensor(taken))


def _assign_all(assigns: list[tuple[Tensor, Node]]) -> None:
    for tensor, node in assigns:
        assign_new(tensor, node)


def _as(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
