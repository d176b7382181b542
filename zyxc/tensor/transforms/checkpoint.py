"""`checkpoint`: computing a function's intermediate values again for its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from zyxc.errors import DTypeError
from zyxc.graph.transforms.gradients import checkpointed
from zyxc.tensor.handle import Handle, node_of, wrap
from zyxc.tensor.tracing.recording import thread
from zyxc.tensor.transforms.leaves import leaves_of, map_tree
from zyxc.tensor.transforms.staging import recorded

P = ParamSpec("P")
R = TypeVar("R")


def checkpoint(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, but a gradient keeps only what it read, and computes the rest again.

    Its Python runs once, so its random draws are the same both times, and its assigns happen once.

    >>> import zyxc
    >>> zyxc.grad(zyxc.checkpoint(lambda x: (x * x).square()))(zyxc.Tensor(2.0)).item()
    32.0
    """
    if not callable(f):
        raise DTypeError(
            f"checkpoint takes a function or a module, got {type(f).__name__}; "
            "write checkpoint(f)(x)"
        )

    @functools.wraps(f, updated=())
    def recomputing(*args: P.args, **kwargs: P.kwargs) -> R:
        if not thread.open:
            return f(*args, **kwargs)
        with recorded() as recording:
            result = f(*args, **kwargs)
            tensors = [x for x in leaves_of(result, "result").values() if isinstance(x, Handle)]
            nodes = {id(x): node_of(x) for x in tensors if x.dtype.is_float}

        def marked(_: str, leaf: Any) -> Any:
            if (node := nodes.get(id(leaf))) is None or recording.is_boundary(node):
                return leaf
            return wrap(checkpointed(node, recording.subgraph([node])[0]))

        return cast(R, map_tree(marked, result, "result"))

    return recomputing
