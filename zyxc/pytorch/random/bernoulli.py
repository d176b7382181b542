"""Dropout's masks, with the values and the generator of PyTorch, whose own loop is far slower."""

import ctypes
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from torch import fx

from zyxc import settings
from zyxc.backends.c.backend import CBackend
from zyxc.backends.executable import Code
from zyxc.errors import BackendError
from zyxc.locks import fork_safe_lock
from zyxc.pytorch.nodes import calls
from zyxc.pytorch.ops.table import aten

_Kernel: TypeAlias = Callable[..., int]

_MIN_ELEMENTS = 1 << 14
_WORDS = 624
# How the state of PyTorch's CPU generator begins.
_STATE = np.dtype(
    [("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", _WORDS)]
)
_lock = fork_safe_lock()


def replace_draws(module: fx.GraphModule) -> None:
    for node in calls(module.graph, aten.bernoulli_.float):
        if not node.kwargs:
            node.target = bernoulli_
    module.recompile()


def bernoulli_(mask: torch.Tensor, p: float = 0.5) -> torch.Tensor:
    is_plain = mask.dtype is torch.bool and mask.is_cpu and mask.is_contiguous()
    if is_plain and mask.numel() >= _MIN_ELEMENTS and 0 <= p <= 1:
        with _lock:
            if (kernel := _kernel()) and _draw(kernel, mask, p, torch.default_generator):
                return mask
    return mask.bernoulli_(p)


def _draw(kernel: _Kernel, mask: torch.Tensor, p: float, generator: torch.Generator) -> bool:
    """False if another thread has used the generator meanwhile."""
    before = generator.get_state()
    after = before.clone()
    (state,) = after.numpy()[: _STATE.itemsize].view(_STATE)
    words, used = state["words"].astype(np.uint32), _WORDS + 1 - int(state["left"])
    if not 0 <= used <= _WORDS:
        return False
    used = kernel(words.ctypes.data, used, mask.data_ptr(), mask.numel(), math.ceil(p * 2**53))
    state["words"], state["next"], state["left"] = words, used, _WORDS + 1 - used
    if is_unchanged := torch.equal(generator.get_state(), before):
        generator.set_state(after)
    return bool(is_unchanged)


@functools.cache
def _kernel() -> _Kernel | None:
    """None unless it draws as this build of PyTorch does. Some use MKL's generator."""
    code = Code(Path(__file__).with_suffix(".c").read_text(), 1, symbol="zx_bernoulli")
    try:
        address = CBackend(settings.current()).address_of(code)
    except BackendError:
        return None
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    kernel = ctypes.CFUNCTYPE(count, pointer, count, pointer, count, ctypes.c_uint64)(address)
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    found, expected = torch.empty(2, _MIN_ELEMENTS, dtype=torch.bool, device="cpu")
    expected.bernoulli_(0.7, generator=theirs)
    is_alike = _draw(kernel, found, 0.7, ours) and torch.equal(found, expected)
    return kernel if is_alike and torch.equal(ours.get_state(), theirs.get_state()) else None
