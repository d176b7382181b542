"""ATen's ops as zyxc's, in one table that a module for each family fills."""

from zyxc.pytorch.ops import (  # noqa: F401
    attention,
    control,
    creation,
    elementwise,
    indexing,
    losses,
    norms,
    recurrent,
    reductions,
    shapes,
    spatial,
)
from zyxc.pytorch.ops.table import lowering_of

__all__ = ["lowering_of"]
