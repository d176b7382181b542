"""The backend behind `torch.compile(model, backend="zyxc")`.

PyTorch finds it by an entry point, so nothing here is imported until then.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zyxc.errors import BackendError
from zyxc.pytorch.options import CompileOptions

__all__ = ["backend"]

_OLDEST_TORCH = 2, 11


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one graph that Dynamo captured."""
    if torch.__version__ < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise BackendError(
            f'backend="zyxc" needs PyTorch {oldest} or later, but this is {torch.__version__}; '
            f'run pip install "torch>={oldest}"'
        )
    from zyxc.pytorch.compiler import compile_graph  # An older PyTorch lacks what this imports.

    return compile_graph(module, example_inputs, CompileOptions.of(mode, options or {}))


def _reset() -> None:
    from zyxc.pytorch.sizes import forget_sizes

    forget_sizes()


vars(backend)["reset"] = _reset  # `torch.compiler.reset` calls it.
