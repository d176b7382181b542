"""A part of a graph that runs as one plan, made anew for each form of its arguments."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from zyxc.pytorch.options import CompileOptions
from zyxc.pytorch.specialization import Specialization, Subgraph, form_of
from zyxc.pytorch.threads import on_pytorchs_threads

# Each holds memory for its intermediate values. One that was dropped comes back from the cache.
_PLANS_KEPT = 8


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
        options = self._options.for_freeze()
        # Where shapes vary, each may be seen only once, and a search would never pay.
        if options["tune"] is None and forms != self._first_forms:
            options["tune"] = 0
        with on_pytorchs_threads(threads):
            return Specialization(self._subgraph, forms, options)
