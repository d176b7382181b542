"""Tensors as parameters and buffers of modules: `requires_grad`, and augmented assignment."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from zyxc.errors import DTypeError
from zyxc.tensor.handle import original
from zyxc.tensor.jit.bytecode import next_store
from zyxc.tensor.tracing.recording import Role, jit_watcher, note_getattr, note_setattr

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor


def role_of(tensor: Tensor) -> Role:
    tensor = original(tensor)
    if tensor._role is None:
        tensor._role = Role()
    return tensor._role


def requires_grad(self: Tensor) -> bool:
    """Whether optimizers train this tensor, and a module lists it among its parameters."""
    role = role_of(self)
    note_getattr(role, "requires_grad")
    return role.requires_grad and self.dtype.is_float


def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """With False, keep this tensor fixed. It can still be the source of a gradient."""
    role = role_of(self)
    if role.requires_grad != bool(requires_grad) or jit_watcher():
        note_setattr(role, "requires_grad")
        role.requires_grad = bool(requires_grad)
    return self


def augmented(op: Callable[[Tensor, Any], Tensor], sign: str) -> Callable[[Tensor, Any], Tensor]:
    """`x += y`, which rebinds `x`. It raises if a module would be left with the old tensor."""

    def rebind(self: Tensor, other: Any) -> Tensor:
        result, role = op(self, other), self._role
        if role is None or result is NotImplemented or result.shape != self.shape:
            return result
        if role.store and next_store(sys._getframe(1)) != role.store:
            raise DTypeError(
                f"`p {sign}= x` would bind p to a new tensor, and leave the one that a module "
                f"holds as it is; write p.assign(p {sign} x) to update it, or p = p {sign} x"
            )
        result._role = Role(role.requires_grad)
        return result

    return rebind
