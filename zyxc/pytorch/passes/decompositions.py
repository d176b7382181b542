"""How AOTAutograd spells the ops that have no lowering of their own."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from zyxc.pytorch.ops import lowering_of
from zyxc.pytorch.ops.table import LOWERINGS, aten
from zyxc.pytorch.passes import eager_strides
from zyxc.pytorch.random.draws import IN_PLACE, is_random

# PyTorch has decompositions for these too, though it leaves them out of core ATen's.
_BEYOND_CORE = """
    addmv grid_sampler_2d upsample_bicubic2d _native_batch_norm_legit native_batch_norm
    _batch_norm_with_update_functional _batch_norm_no_update batch_norm_backward
    tril_indices triu_indices dist new_empty_strided
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    further = get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()])
    table = dict(core_aten_decompositions().items()) | further
    kept = {op: rule for op, rule in table.items() if not (lowering_of(op) or is_random(op))}
    probed = filter(_is_probed, [*kept, *_lowered_overloads()])
    corrected = {op: eager_strides.corrected(op, kept.get(op)) for op in (*probed, *IN_PLACE)}
    return kept | corrected | {aten.native_dropout.default: _dropout}


def _lowered_overloads() -> Iterator[Any]:
    for op in LOWERINGS:
        if hasattr(op, "overloads"):
            yield from (getattr(op, name) for name in op.overloads())
        elif hasattr(op, "overloadpacket"):
            yield op


def _is_probed(op: Any) -> bool:
    """Whether `op` is one of ATen's that returns new memory and changes nothing."""
    if getattr(op, "namespace", None) != "aten" or is_random(op):
        return False
    return not any(each.alias_info for each in op._schema.arguments)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """With the draw that eager PyTorch makes."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if p == 1:  # Eager PyTorch draws nothing.
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    kept = aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return x * kept * (1 / (1 - p)), kept
