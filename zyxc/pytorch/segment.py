"""A part of a graph that runs as one plan, made anew for each form of its arguments."""

import functools
import warnings
from collections.abc import Hashable
from typing import Any

import torch

from zyxc.errors import ZyxcWarning
from zyxc.pytorch.options import CompileOptions
from zyxc.pytorch.specialization import Specialization, Subgraph, form_of
from zyxc.pytorch.threads import on_pytorchs_threads

# Each holds memory for its intermediate values. One that was dropped comes back from the cache.
_PLANS_KEPT = 8
_TOO_MANY_PLANS = 24
_KEEPS_PLANNING = (
    f"zyxc has made {_TOO_MANY_PLANS} plans for one graph, since its sizes keep changing, and each "
    "takes seconds. Pad inputs to a few sizes, pass positions as tensors, or use a static cache."
)


class Segment:
    def __init__(self, subgraph: Subgraph, options: CompileOptions) -> None:
        self._subgraph = subgraph
        self._options = options
        self._first_forms: Hashable = None
        self._specialized = functools.lru_cache(_PLANS_KEPT)(self._specialize)

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        forms = tuple(map(form_of, arguments))
        return self._specialized(forms, torch.get_num_threads()).run(arguments)

    def _specialize(self, forms: tuple[Any, ...], threads: int) -> Specialization:
        if self._first_forms is None:
            self._first_forms = forms
        if self._specialized.cache_info().misses == _TOO_MANY_PLANS:
            warnings.warn(_KEEPS_PLANNING, ZyxcWarning, stacklevel=2)
        options = self._options.for_freeze()
        # Where shapes vary, each may be seen only once, and a search would never pay.
        if options["tune"] is None and forms != self._first_forms:
            options["tune"] = 0
        with on_pytorchs_threads(threads):
            return Specialization(self._subgraph, forms, options)
