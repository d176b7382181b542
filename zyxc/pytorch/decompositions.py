"""How AOTAutograd spells the ops that have no lowering of their own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from zyxc.pytorch.draws import is_random
from zyxc.pytorch.ops import lowering_of
from zyxc.pytorch.ops.table import aten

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
    return kept | {aten.native_dropout.default: _dropout}


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """With the draw that eager PyTorch makes."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept
