"""Stands in for the module `cudnn`, with its signatures, and computes with NumPy."""

import enum

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.cuda.emulator import gpu
from tests.cuda.emulator.libcublas import array_at

data_type = enum.Enum("data_type", "FLOAT HALF BFLOAT16")
heur_mode = enum.Enum("heur_mode", "A B FALLBACK")
numerical_note = enum.Enum(
    "numerical_note",
    "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC WINOGRAD "
    "WINOGRAD_TILE_4x4 WINOGRAD_TILE_6x6 WINOGRAD_TILE_13x13 STRICT_NAN_PROP",
)
_DTYPES = {"FLOAT": np.float32, "HALF": np.float16, "BFLOAT16": ml_dtypes.bfloat16}
# The notes of each engine. Those that zyxc should refuse come first, and are a little wrong.
_ENGINES = ("NONDETERMINISTIC", "WINOGRAD", "TENSOR_CORE", None)
_streams = []


class cudnnGraphNotSupportedError(Exception):
    pass


def create_handle():
    _streams.append(None)
    return len(_streams)


def set_stream(handle, stream):
    _streams[handle - 1] = stream


class _Tensor:
    def __init__(self, dim=None, stride=None, kind=None):
        self.dim, self.stride, self.kind = dim, stride, kind

    def _setter(name):
        return lambda self, value: setattr(self, name, value) or self

    set_output, set_dim, set_stride, set_data_type = map(_setter, ("kept", "dim", "stride", "kind"))


def _windows(x, taps, stride, dilation):
    spans = [(count - 1) * apart + 1 for count, apart in zip(taps, dilation, strict=True)]
    every = sliding_window_view(x, spans, range(2, x.ndim))
    return every[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]


def _weights(q, k, scale, is_causal):
    scores = q @ k.mT * np.float32(scale)
    scores = (
        np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf) if is_causal else scores
    )
    top = scores.max(-1, keepdims=True)
    return scores, top + np.log(np.exp(scores - top).sum(-1, keepdims=True))


class pygraph:
    def __init__(self, *, io_data_type, intermediate_data_type, compute_data_type, handle):
        assert intermediate_data_type is compute_data_type is data_type.FLOAT and handle
        self._is_narrow, self._stages, self._refused = (
            io_data_type is not data_type.FLOAT,
            [],
            set(),
        )

    def tensor(self, dim, stride, data_type, name=""):
        return _Tensor(dim, stride, data_type)

    def _node(self, compute, inputs, count):
        self._compute, self._inputs, self._outputs = (
            compute,
            inputs,
            [_Tensor() for _ in range(count)],
        )
        return self._outputs

    def conv_fprop(self, image, weight, *, padding, stride, dilation):
        def compute(x, w):
            groups, places = x.shape[1] // w.shape[1], "xyz"[: len(stride)]
            x, taps = _windows(x, w.shape[2:], stride, dilation), "ijk"[: len(stride)]
            x, w = x.reshape(len(x), groups, -1, *x.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
            return [np.einsum(f"ngc{places}{taps},goc{taps}->ngo{places}", x, w, optimize=True)]

        assert not any(padding) and image.stride[1] == weight.stride[1] == 1
        return self._node(compute, [image, weight], 1)[0]

    def conv_wgrad(self, image, loss, *, padding, stride, dilation):
        def compute(x, y):
            _, channels, *taps = self._outputs[0].dim
            groups, places, ijk = x.shape[1] // channels, "xyz"[: len(taps)], "ijk"[: len(taps)]
            x = _windows(x, taps, stride, dilation)
            x, y = (each.reshape(len(x), groups, -1, *each.shape[2:]) for each in (x, y))
            return [np.einsum(f"ngc{places}{ijk},ngo{places}->goc{ijk}", x, y, optimize=True)]

        assert not any(padding) and image.stride[1] == loss.stride[1] == 1
        return self._node(compute, [image, loss], 1)[0]

    def sdpa(self, q, k, v, *, attn_scale, use_causal_mask, generate_stats):
        def compute(q, k, v):
            scores, statistics = _weights(q, k, attn_scale, use_causal_mask)
            return [np.exp(scores - statistics) @ v, statistics][: 1 + generate_stats]

        assert self._is_narrow and len(q.dim) == 4 and q.stride[-1] == 1
        return [*self._node(compute, [q, k, v], 1 + generate_stats), None][:2]

    def sdpa_backward(
        self, q, k, v, o, dO, stats, *, attn_scale, use_causal_mask, use_deterministic_algorithm
    ):
        def compute(q, k, v, o, do, statistics):
            p = np.exp(_weights(q, k, attn_scale, use_causal_mask)[0] - statistics)
            ds = p * (do @ v.mT - (do * o).sum(-1, keepdims=True)) * attn_scale
            return [ds @ k, ds.mT @ q, p.mT @ do]

        assert use_deterministic_algorithm and stats.kind is data_type.FLOAT
        return self._node(compute, [q, k, v, o, dO, stats], 3)

    def _stage(name, before):
        def method(self, *arguments):
            assert self._stages[-1:] == before
            self._stages.append(name)

        return method

    validate = _stage("validate", [])
    build_operation_graph = _stage("build", ["validate"])
    create_execution_plans = _stage("create", ["build"])
    check_support = _stage("check", ["create"])

    def deselect_numeric_notes(self, notes):
        self._refused |= {note.name for note in notes}

    def deselect_workspace_greater_than(self, nbytes):
        assert self._stages[-1] == "create"

    def get_execution_plan_count(self):
        return len(_ENGINES)

    def build_plan_at_index(self, index):
        assert self._stages[-1] == "check"
        if _ENGINES[index] in self._refused:
            raise cudnnGraphNotSupportedError("it has been deselected")

    def execute_plan_at_index(self, tensor_to_device_buffer, workspace, index, handle):
        def array(tensor):
            address = tensor_to_device_buffer[tensor]
            return array_at(address, _DTYPES[tensor.kind.name], tensor.dim, tensor.stride)

        def run():
            results = self._compute(*(array(each).astype(np.float32) for each in self._inputs))
            error = 1e-3 if _ENGINES[index] and not self._is_narrow else 0
            for tensor, result in zip(self._outputs, results, strict=True):
                array(tensor)[...] = result.reshape(tensor.dim) * np.float32(1 + error)

        assert _ENGINES[index] not in self._refused and all(each.kept for each in self._outputs)
        gpu().driver.library_work("cudnn", _streams[handle - 1], run)
