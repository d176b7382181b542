"""How large a tensor and a graph may be. docs/limits.md states these figures."""

import math

from zyxc.errors import ShapeError, TapeError
from zyxc.graph.dtypes import DType
from zyxc.machine import usable_memory

MOST_AXES = 64  # as in NumPy
MOST_BYTES = 1 << 50  # so that no index or offset can overflow
MOST_NODES = 1_000_000


def require_form(shape: tuple[int, ...], dtype: DType) -> None:
    if len(shape) > MOST_AXES:
        raise ShapeError(
            f"a tensor may have at most {MOST_AXES} axes, and this one would have {len(shape)}; "
            "merge some with reshape"
        )
    # An empty tensor has strides too.
    if math.prod(filter(None, shape)) * dtype.itemsize > MOST_BYTES:
        raise ShapeError(
            f"a tensor may span at most 2^{MOST_BYTES.bit_length() - 1} bytes, and {dtype} of "
            f"shape {shape} would span more; check the sizes, or work on it in parts"
        )


def require_node_count(count: int) -> None:
    if count > MOST_NODES:
        raise TapeError(
            f"a graph may have at most {MOST_NODES:,} nodes, and this one has {count:,}; "
            "record one pass of the loop on the tape, and replay that"
        )


def require_memory(nbytes: int, purpose: str) -> None:
    """The system may promise memory that it lacks, and kill the process that then touches it."""
    if nbytes > (usable := usable_memory()):
        raise MemoryError(
            f"{purpose} would take {nbytes / 2**30:,.1f} GiB, and this machine has "
            f"{usable / 2**30:,.1f} GiB for this process; use smaller tensors or a smaller batch"
        )
