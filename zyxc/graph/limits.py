"""How large a tensor and a graph may be. docs/limits.md states these figures."""

import math

from zyxc.errors import ShapeError, TapeError
from zyxc.graph.dtypes import DType
from zyxc.machine import usable_memory

MAX_AXES = 64  # as in NumPy
MAX_BYTES = 1 << 50  # so that no index or offset can overflow
MAX_NODES = 1_000_000


def require_valid_type(shape: tuple[int, ...], dtype: DType) -> None:
    if len(shape) > MAX_AXES:
        raise ShapeError(
            f"a tensor may have at most {MAX_AXES} axes, and this one would have {len(shape)}; "
            "merge some with reshape"
        )
    # An empty tensor has strides too.
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_BYTES:
        raise ShapeError(
            f"a tensor may span at most 2^{MAX_BYTES.bit_length() - 1} bytes, and {dtype} of "
            f"shape {shape} would span more; check the sizes, or work on it in parts"
        )


def require_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise TapeError(
            f"a graph may have at most {MAX_NODES:,} nodes, and this one has {count:,}; "
            "record one pass of the loop on the tape, and replay that"
        )


def require_memory(nbytes: int, purpose: str) -> None:
    """The system may promise memory that it lacks, and kill the process that then touches it."""
    if nbytes > (usable := usable_memory()):
        raise MemoryError(
            f"{purpose} would take {nbytes / 2**30:,.1f} GiB, and this machine has "
            f"{usable / 2**30:,.1f} GiB for this process; use smaller tensors or a smaller batch"
        )
