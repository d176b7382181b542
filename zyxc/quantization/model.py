"""`quantize`, and the module that it returns."""

import copy
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from zyxc.errors import DTypeError, SettingError, TapeError
from zyxc.graph import build
from zyxc.graph.editing import rebuild
from zyxc.graph.node import Node, type_text
from zyxc.nn.module import Module
from zyxc.quantization.calibration import Findings, calibrated
from zyxc.quantization.calls import recorded
from zyxc.quantization.uses import use_in
from zyxc.quantization.weight import Weight
from zyxc.quantization.weight_only import block_length, in_blocks
from zyxc.tensor.handle import as_state, assign, view_of, wrap
from zyxc.tensor.jit.decorator import Jitted
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.recording import Cell, thread
from zyxc.tensor.tracing.tape import tensors_in
from zyxc.tensor.trees import unflatten


def quantize(
    model: Callable[..., Any], calibration: Any = None, *, bits: int = 8, skip: Any = ()
) -> Any:
    """A quantized version of a model. `model` is left as it is, and `skip` stays in floats.

    With no `calibration`, it is a copy of the module whose weights are stored in 8 or 4 `bits`.
    With it, the products of a module or a function are in INT8 too. It holds batches like those to
    come: each a tensor or array, a tuple of arguments, or a dict of them by name.

    >>> import zyxc
    >>> layer, x = zyxc.nn.Linear(64, 8), zyxc.Tensor.randn(32, 64)
    >>> small = zyxc.quantize(layer, [x])
    >>> small.state_dict()["weight"].dtype, (small(x) - layer(x)).abs().max().item() < 0.05
    (DType.I8, True)
    """
    if not callable(model) or isinstance(model, Quantized):
        raise DTypeError(
            f"quantize takes a module or a function in floats, got {type(model).__name__}; "
            "for a frozen tape, pass lambda *inputs: step.replay(inputs)"
        )
    if thread.open:
        raise TapeError("quantize cannot be recorded; call it before the tape opens, outside jit")
    if bits not in ((4, 8) if calibration is None else (8,)):
        raise SettingError(f"quantize: bits must be 8, or 4 with no calibration; got {bits!r}")
    skipped = set(map(id, _tensors_of(skip)))
    if not isinstance(model, Module) and calibration is None:
        raise DTypeError("quantize finds a function's weights by calling it; give calibration")
    if not isinstance(model, Module):
        findings = enumerate(calibrated(model, calibration, skipped))
        return Quantized(model, (Member(str(at), found.tensor, found) for at, found in findings))
    twins: dict[int, Any] = {}
    twin = _twin(model, twins).eval()
    if not skipped <= twins.keys():
        raise SettingError("quantize: skip has a layer or tensor that is no part of the model")
    fixed = {id(twins[key]) for key in skipped}.union(map(id, twin.buffers()))
    if calibration is None:
        return _with_narrow_weights(twin, bits, fixed)
    read = {id(found.tensor): found for found in calibrated(twin, calibration, fixed)}
    named: dict[int, Member] = {}
    for held in twin._tensors():
        key = id(held.tensor)
        named.setdefault(key, Member(held.name, held.tensor, read.get(key), held.is_saved))
    return Quantized(twin, named.values())


def _with_narrow_weights(twin: Module, bits: int, fixed: set[int]) -> Module:
    weights = {
        id(x.tensor): x for x in twin._tensors() if x.tensor.numel() and id(x.tensor) not in fixed
    }
    lengths = [(x, n) for x in weights.values() if (n := block_length(x.tensor.shape, bits))]
    if not lengths:
        raise SettingError(
            "quantize found no weight: the model has no parameter of two or more axes whose rows "
            "divide into blocks of 8 to 128, outside skip"
        )
    for (name, tensor, *_), length in lengths:
        tensor._node = build.data(
            in_blocks(name, tensor.numpy(), bits, length), tensor._node.device
        )
        tensor.requires_grad_(False)
    return twin


def _tensors_of(things: Any) -> list[Tensor]:
    if isinstance(things, Module):
        return [held.tensor for held in things._tensors()]
    if isinstance(things, list | tuple):
        return [tensor for thing in things for tensor in _tensors_of(thing)]
    return tensors_in(things, "quantize's skip")


def _twin(value: Any, twins: dict[int, Any]) -> Any:
    """A copy of the modules, tensors and containers in `value`. It shares all else, memory too."""
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, tuple):
        items = [_twin(item, twins) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, Tensor):
        twins[id(value)] = tensor = as_state(view_of(value._node))
        tensor._role = copy.copy(value._role)
    elif isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _twin(value.__self__, twins))
    elif isinstance(value, Jitted):
        _, (function, *settings) = value.__reduce__()
        return Jitted(_twin(function, twins), *settings)
    elif isinstance(value, Module | list | dict):
        twins[id(value)] = twin = copy.copy(value)
        parts: Any = vars(twin) if isinstance(twin, Module) else twin
        for key in range(len(parts)) if isinstance(value, list) else list(parts):
            parts[key] = _twin(parts[key], twins)
    return twins.get(id(value), value)


class Member(NamedTuple):
    name: str
    tensor: Cell
    findings: Findings | None  # None if calibration never read it
    is_saved: bool = True


class _Replaced(NamedTuple):
    tensor: Cell
    weight: Weight
    made_from: Node | None  # if the tensor is a function's, and so not ours to let go of


class Quantized(Module):
    """Runs a model, and then puts bytes in place of its weights in the graph that it made."""

    def __init__(self, model: Callable[..., Any], members: Iterable[Member]) -> None:
        self._model = model
        self._state: dict[str, Cell] = {}
        self._replaced: dict[int, _Replaced] = {}
        for name, tensor, findings, is_saved in members:
            named: Mapping[str, Cell] = {name: tensor}
            if findings and (weight := findings.weight(name)):
                made_from = None if isinstance(model, Module) else tensor._node
                self._replaced[id(tensor)] = _Replaced(tensor, weight, made_from)
                named = weight.tensors(name)
            self._state |= named
            self._buffers = {**self._buffers, **dict.fromkeys(named, is_saved)}
        if not self._replaced:
            raise SettingError(
                "quantize found no weight: the model multiplies by no matrix that it keeps. "
                "Make weights outside a function, not in it or as its arguments"
            )
        self._renew_floats()

    def _attributes(self) -> Iterable[tuple[str, Any]]:
        return self._state.items()

    def extra_repr(self) -> str:
        name = getattr(self._model, "__name__", type(self._model).__name__)
        return f"{name}, with {len(self._replaced)} of its tensors in INT8"

    def _renew_floats(self) -> None:
        """The model's own weights take no memory, unless it reads a value that depends on them."""
        for tensor, weight, made_from in self._replaced.values():
            if made_from is None:
                tensor._node = weight.on_demand(tensor._node.dtype)
            elif made_from is not tensor._node:
                raise TapeError(
                    f"a quantized function's weight {type_text(made_from.shape, made_from.dtype)} "
                    "has been assigned since; quantize it again, or name that tensor in skip"
                )

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self._renew_floats()
        call = recorded(self._model, args, kwargs)
        weights = {
            node: self._replaced[id(tensor)].weight
            for node, tensor in call.held.items()
            if id(tensor) in self._replaced
        }

        def change(original: Node, node: Node) -> Node:
            use = use_in(original, weights)
            return weights[use.weight].computing(use, node) if use else node

        floats = {node: weight.in_floats(node.dtype) for node, weight in weights.items()}
        copies = rebuild(call.computed, change, floats)
        for tensor in call.assigned:
            assign(tensor, copies.get(tensor._node, tensor._node))
        return unflatten(call.result, [wrap(copies.get(node, node)) for node in call.outputs])
