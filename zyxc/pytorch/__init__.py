"""The backend behind `torch.compile(model, backend="zyxc")`.

PyTorch finds it by an entry point, so nothing here is imported until then.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zyxc.pytorch.compiler import compile_graph
from zyxc.pytorch.options import CompileOptions

__all__ = ["backend"]


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one graph that Dynamo captured."""
    return compile_graph(module, example_inputs, CompileOptions.of(mode, options or {}))
