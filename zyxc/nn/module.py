"""The base of every layer and model."""

from __future__ import annotations

import textwrap
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from zyxc.backends.devices import canonical_device
from zyxc.errors import DTypeError, ShapeError
from zyxc.graph.dtypes import AnyDType, as_dtype
from zyxc.nn.state import Parameter, conformed, kept, require_keys, require_mapping, unmatched_keys
from zyxc.tensor.handle import assign, node_of
from zyxc.tensor.ops.conversion import names_dtype
from zyxc.tensor.roles import role_of
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.recording import Role, jit_watcher, note_getattr, note_setattr, thread

# The modules whose `train` or `apply` is under way, so that a reference back to one ends there.
_entered: ContextVar[tuple[Module, ...]] = ContextVar("entered", default=())


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Holds tensors and other modules as attributes, alone or in lists, tuples and dicts.

    Every float tensor is a parameter unless `register_buffer` made it.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.gain = Tensor([2.0])
    ...     def forward(self, x):
    ...         return x * self.gain
    >>> list(Scale().state_dict())
    ['gain']
    """

    # Defaults live on the class, so that a subclass need not call `super().__init__()`.
    _training = True
    _is_trainable = True  # for tensors that it is given later
    _buffers: Mapping[str, bool] = types.MappingProxyType({})  # name: whether it is saved
    _optional_keys: tuple[str, ...] = ()  # of tensors that a state dict may lack

    # A recording depends on the attributes that it reads, so it is told of each.
    if not TYPE_CHECKING:

        def __new__(cls, *args, **kwargs):
            module = super().__new__(cls)
            if watcher := jit_watcher():
                watcher.made.add(id(module))
            return module

        def __getattribute__(self, name):
            if thread.open and name[:2] != "__":
                note_getattr(self, name)
            return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        note_setattr(self, name)
        super().__setattr__(name, value)
        for path, held in _flattened(name, value):
            if isinstance(held, Tensor):
                self._adopt(path, held)

    def __delattr__(self, name: str) -> None:
        note_setattr(self, name)
        super().__delattr__(name)

    def _adopt(self, path: str, tensor: Tensor) -> None:
        role = tensor._role = tensor._role or Role(vars(self).get("_is_trainable", True))
        role.store = role.store or ("STORE_SUBSCR" if "." in path else "STORE_ATTR")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.forward(*args, **kwargs)
        except AttributeError as error:
            if isinstance(error.obj, np.ndarray) and hasattr(Tensor, error.name or ""):
                raise DTypeError(
                    f"{type(self).__name__} needs a tensor to call {error.name} on, got a NumPy "
                    "array; wrap data in Tensor(...)"
                ) from error
            raise

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} cannot be called; define its forward()")

    forward: Callable[..., Any] = _no_forward

    @property
    def training(self) -> bool:
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = mode

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and batch norm. Freeze a tape for each mode that you need."""
        if not isinstance(mode, bool):
            raise DTypeError(f"train takes True or False, got {mode!r}")
        self.training = mode
        self._for_children(lambda child: child.train(mode))  # A child may override `train`.
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """With False, leave this module's tensors out of `parameters()`. They are still saved."""
        for module in self.modules():
            module._is_trainable = bool(requires_grad)
        for held in self._tensors():
            held.tensor.requires_grad_(requires_grad)
        return self

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Hold `tensor` as state that is not trained, and is saved only if `persistent`."""
        if tensor is not None:
            tensor = kept(tensor) if isinstance(tensor, Tensor) else Parameter(tensor)
        setattr(self, name, tensor)
        self._buffers = {**self._buffers, name: persistent}

    def add_module(self, name: str, module: Module | None) -> None:
        setattr(self, name, module)

    def _attributes(self) -> Iterable[tuple[str, Any]]:
        """What this module holds, under the names that a state dict gives it."""
        return vars(self).items()

    def _members(self) -> Iterator[tuple[str, Any]]:
        if watcher := jit_watcher():
            watcher.read_members(self, (Tensor, Module))
        for name, value in self._attributes():
            yield from _flattened(name, value)

    def named_children(self) -> list[tuple[str, Module]]:
        return _once((name, held) for name, held in self._members() if isinstance(held, Module))

    def children(self) -> list[Module]:
        return [child for _, child in self.named_children()]

    def _for_children(self, action: Callable[[Module], object]) -> None:
        owners = (*_entered.get(), self)
        token = _entered.set(owners)
        try:
            for child in self.children():
                if not any(child is owner for owner in owners):
                    action(child)
        finally:
            _entered.reset(token)

    def _descend(self, path: str = "", *above: Module) -> Iterator[tuple[str, Module]]:
        """Every module under every name that it has, but for references back to an owner."""
        yield path, self
        above = (*above, self)
        for name, held in self._members():
            if isinstance(held, Module) and not any(held is owner for owner in above):
                yield from held._descend(_joined(path, name), *above)

    def named_modules(self) -> list[tuple[str, Module]]:
        return _once(self._descend())

    def modules(self) -> list[Module]:
        return [module for _, module in self.named_modules()]

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call `function` on every module, children before their owner."""
        self._for_children(lambda child: child.apply(function))
        function(self)
        return self

    def _tensors(self) -> Iterator[_Held]:
        for path, module in self._descend():
            for name, held in module._members():
                if isinstance(held, Tensor):
                    if not (held._role and held._role.store):
                        module._adopt(name, held)
                    is_buffer = name in module._buffers or not held.dtype.is_float
                    is_saved = module._buffers.get(name, True)
                    is_needed = is_saved and name not in module._optional_keys
                    yield _Held(_joined(path, name), held, is_buffer, is_saved, is_needed)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """The trainable tensors, in a stable order. One that is shared appears once."""
        found = (held for held in self._tensors() if not held.is_buffer)
        return _once((held.name, held.tensor) for held in found if held.tensor.requires_grad)

    def parameters(self) -> list[Tensor]:
        return [tensor for _, tensor in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        return _once((held.name, held.tensor) for held in self._tensors() if held.is_buffer)

    def buffers(self) -> list[Tensor]:
        return [tensor for _, tensor in self.named_buffers()]

    def get_params(self) -> list[Tensor]:
        return self.parameters()

    def set_params(self, values: Iterable[Any]) -> None:
        """Assign one value to each tensor of `get_params()`, or to none if any does not fit."""
        targets, values = self.get_params(), list(values)
        if len(values) != len(targets):
            raise ShapeError(
                f"set_params needs one value for each of the {len(targets)} parameters, "
                f"got {len(values)}; give them in the order of get_params()"
            )
        names = {id(tensor): name for name, tensor in self.named_parameters()}
        ready = [
            conformed("set_params", names.get(id(target), f"parameter {at}"), value, target)
            for at, (target, value) in enumerate(zip(targets, values, strict=True))
        ]
        for target, value in zip(targets, ready, strict=True):
            target.assign(value)

    def _saved(self) -> dict[str, Tensor]:
        return {held.name: held.tensor for held in self._tensors() if held.is_saved}

    def state_dict(self) -> dict[str, Tensor]:
        """Parameters and buffers by name, as they are now: later steps do not change them."""
        return {name: Tensor(tensor) for name, tensor in self._saved().items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Assign tensors or arrays by name. If this raises, the module is as it was."""
        require_mapping(state_dict)
        targets = self._saved()
        needed = [held.name for held in self._tensors() if held.is_needed]
        missing, unexpected = unmatched_keys(state_dict, targets, needed)
        if strict:
            require_keys(missing, unexpected, "pass strict=False to load the keys that match")
        ready = {
            name: conformed("load_state_dict", name, state_dict[name], target)
            for name, target in targets.items()
            if name in state_dict
        }
        for name, value in ready.items():
            targets[name].assign(value)
        return IncompatibleKeys(missing, unexpected)

    def to(self, device: str | AnyDType | None = None, dtype: AnyDType | None = None) -> Self:
        """Move every tensor to a device, convert the float ones to a dtype, or both.

        A tensor cannot change its dtype, so conversion makes new ones: convert a model before
        freezing a tape or making parameter groups from it.
        """
        if dtype is None and (not isinstance(device, str) or names_dtype(device)):
            device, dtype = None, device
        if device is not None and not isinstance(device, str):
            raise DTypeError(f"to takes a device and then a dtype, got {device!r} and {dtype!r}")
        place = None if device is None else canonical_device(device)
        wanted = None if dtype is None else as_dtype(dtype)
        if wanted and not wanted.is_float:
            raise DTypeError(f"to: parameters are floats, so a module cannot become {wanted}")
        converted: dict[int, Tensor] = {}
        for _, tensor in _once((held.name, held.tensor) for held in self._tensors()):
            if wanted and tensor.dtype.is_float and tensor.dtype is not wanted:
                converted[id(tensor)] = copy = Parameter(tensor, wanted, place)
                copy.requires_grad_(tensor.requires_grad)
                role_of(tensor).is_replaced = True
            elif place:
                assign(tensor, node_of(Tensor(tensor, device=place)))
        for module in self.modules() if converted else ():
            _replaced(vars(module), converted)
        return self

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ", ".join(
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if not name.startswith("_") and _is_setting(value)
        )

    def __repr__(self) -> str:
        return self._described()

    def _described(self, *above: Module) -> str:
        if any(self is owner for owner in above):
            return f"{type(self).__name__}(...)"
        settings = self.extra_repr()
        lines = [
            f"({name}): {child._described(*above, self)}" for name, child in self.named_children()
        ]
        if not lines:
            return f"{type(self).__name__}({settings})"
        body = textwrap.indent("\n".join(filter(None, [settings, *lines])), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


class _Held(NamedTuple):
    name: str
    tensor: Tensor
    is_buffer: bool
    is_saved: bool
    is_needed: bool  # when loading


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Tensor | Module]]:
    if isinstance(value, Tensor | Module):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, Tensor | Module | list | tuple | dict):
                yield from _flattened(f"{name}.{key}", item)


def _replaced(value: Any, tensors: dict[int, Tensor]) -> Any:
    """`value`, holding each of `tensors` in place of the one with its id."""
    if isinstance(value, list | dict):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _replaced(value[key], tensors)
    elif isinstance(value, tuple) and any(_flattened("", value)):
        items = [_replaced(item, tensors) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return tensors.get(id(value), value)


def _once(named: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, held in named:
        first.setdefault(id(held), (name, held))
    return list(first.values())


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return isinstance(value, int | float | str)
