"""Convolutions and attention by cuDNN, through its graph interface."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zyxc.backends.cuda.context import preload
from zyxc.errors import BackendError
from zyxc.kernel.ir.index import strides_of

_DATA_TYPES = {"F32": "FLOAT", "F16": "HALF", "BF16": "BFLOAT16"}
_NEVER = ("NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION", "DOWN_CONVERT_INPUTS", "FFT")
_ONLY_IN_FAST_MATH = ("WINOGRAD", "WINOGRAD_TILE_4x4", "WINOGRAD_TILE_6x6", "WINOGRAD_TILE_13x13")


def location() -> Path | None:
    spec = importlib.util.find_spec("cudnn")
    return Path(spec.origin) if spec and spec.origin else None


class Cudnn:
    """A handle in the current context."""

    workspace_bytes = 256 << 20

    def __init__(self, stream: int, workspace: int) -> None:
        preload("cudart", "nvrtc", "cublasLt")
        self._cudnn = cudnn = importlib.import_module("cudnn")
        self._handle, self._workspace = cudnn.create_handle(), workspace
        cudnn.set_stream(handle=self._handle, stream=stream)

    def prepared(self, call: Mapping[str, Any]) -> Callable[[Mapping[str, int]], None]:
        graphs = graphs_for(self._cudnn, self._handle, call)
        plans = [(each, each.build(self.workspace_bytes)) for each in graphs]

        def enqueue(at: Mapping[str, int]) -> None:
            for each, plan in plans:
                addresses = {tensor: at[role] for role, tensor in each.tensors.items()}
                each.graph.execute_plan_at_index(addresses, self._workspace, plan, self._handle)

        return enqueue


class _Graph:
    def __init__(self, cudnn: Any, handle: int, call: Mapping[str, Any]) -> None:
        self._cudnn, self._call, self._wide = cudnn, call, cudnn.data_type.FLOAT
        self._given, self._stored = (
            getattr(cudnn.data_type, _DATA_TYPES[x]) for x in call["dtypes"]
        )
        self.tensors: dict[str, Any] = {}
        self.graph = cudnn.pygraph(
            io_data_type=self._given,
            intermediate_data_type=self._wide,
            compute_data_type=self._wide,
            handle=handle,
        )

    def _geometry(self, role: str) -> tuple[list[int], list[int]]:
        """Images have their channels innermost, and attention has its heads within each token."""
        if role == "statistics":
            shape = [*self._call["shapes"]["q"][:-1], 1]
            return shape, strides_of(shape)
        shape = self._call["shapes"][role[-1]]
        order = [0, 2, 1, 3] if "q" in self._call["shapes"] else [0, *range(2, len(shape)), 1]
        strides = strides_of([shape[axis] for axis in order])
        return shape, [strides[order.index(axis)] for axis in range(len(shape))]

    def inputs(self, *roles: str) -> list[Any]:
        for role in roles:
            (shape, strides), kind = self._geometry(role), self._type_of(role, self._given)
            self.tensors[role] = self.graph.tensor(shape, strides, kind, name=role)
        return [self.tensors[role] for role in roles]

    def outputs(self, roles: Sequence[str], tensors: Sequence[Any]) -> _Graph:
        for role, tensor in zip(roles, tensors, strict=False):
            shape, strides = self._geometry(role)
            tensor.set_output(True).set_dim(shape).set_stride(strides)
            tensor.set_data_type(self._type_of(role, self._stored))
            self.tensors[role] = tensor
        return self

    def _type_of(self, role: str, usual: Any) -> Any:
        return self._wide if role == "statistics" else usual

    def build(self, workspace_bytes: int) -> int:
        """Returns the number of the plan that the call's `algorithm` stands for."""
        cudnn, graph, refused = self._cudnn, self.graph, list(_NEVER)
        if not self._call.get("is_fast"):
            refused += _ONLY_IN_FAST_MATH
            refused += ["TENSOR_CORE"] * (self._given == self._wide)  # which would mean TF32
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, name) for name in refused])
        graph.deselect_workspace_greater_than(workspace_bytes)
        graph.check_support()
        usable = []
        for plan in range(graph.get_execution_plan_count()):
            with contextlib.suppress(RuntimeError, cudnn.cudnnGraphNotSupportedError):
                graph.build_plan_at_index(plan)  # It refuses one that was deselected.
                usable.append(plan)
            if len(usable) > self._call["algorithm"]:
                return usable[-1]
        raise BackendError(f"it has {len(usable)} engines for this")


def graphs_for(cudnn: Any, handle: int, call: Mapping[str, Any]) -> list[_Graph]:
    """Those that a call runs, in order."""
    first, kind = _Graph(cudnn, handle, call), call["kind"]
    if "strides" in call:
        geometry = {"stride": call["strides"], "dilation": call["dilations"]}
        geometry["padding"] = [0] * len(call["strides"])
        if kind == "convolution":
            return [first.outputs("y", [first.graph.conv_fprop(*first.inputs(*"xw"), **geometry)])]
        return [first.outputs("w", [first.graph.conv_wgrad(*first.inputs(*"xy"), **geometry)])]
    options = {"attn_scale": call["scale"], "use_causal_mask": call["is_causal"]}
    is_gradient = kind == "attention gradient"
    results = first.graph.sdpa(*first.inputs(*"qkv"), generate_stats=is_gradient, **options)
    if not is_gradient:
        return [first.outputs("o", results)]
    second = _Graph(cudnn, handle, call)
    operands = second.inputs(*"qkvo", "do", "statistics")
    gradients = second.graph.sdpa_backward(*operands, use_deterministic_algorithm=True, **options)
    return [
        first.outputs(["o", "statistics"], results),
        second.outputs(["dq", "dk", "dv"], gradients),
    ]
