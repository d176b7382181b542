"""A part of a graph that runs as one plan, which serves a range of each size that varies."""

import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from zyxc import settings
from zyxc.errors import ZyxcWarning
from zyxc.graph.sizes.history import SizeHistory
from zyxc.locks import fork_safe_lock
from zyxc.plan.cache.loaded import plan_cache
from zyxc.plan.patterns.snapshot import RegistrySnapshot
from zyxc.plan.tuning.refinement import DEFAULT_BUDGET
from zyxc.pytorch import sizes
from zyxc.pytorch.nodes import SYMBOLIC, example_of
from zyxc.pytorch.options import CompileOptions
from zyxc.pytorch.sizes import Expected, Expression
from zyxc.pytorch.specialization import (
    FixedSize,
    Specialization,
    Subgraph,
    general_signature,
    signature_of,
)
from zyxc.pytorch.threads import on_pytorchs_threads

_PLANS_KEPT = 8
# A search gains about a tenth at best, so it can pay only for a plan that runs this long again.
_SECONDS_BEFORE_SEARCH = 10 * DEFAULT_BUDGET
_TOO_MANY_PLANS = 12
_KEEPS_PLANNING = (
    "zyxc has made {} plans for one graph, and each takes seconds, since {}. Pad inputs to a few "
    "sizes, or pass numbers that change as tensors."
)


class Segment:
    def __init__(
        self, subgraph: Subgraph, options: CompileOptions, expected: Mapping[Expression, Expected]
    ) -> None:
        self._subgraph, self._options = subgraph, options
        self._variables = sizes.variables_of(subgraph.inputs)
        examples = list(map(example_of, subgraph.inputs))
        self._gpu = next((gpu.name for gpu in subgraph.gpus), None)
        # The arguments that the variables do not describe. Plans are for their exact signatures.
        self._exact = [at for at, x in enumerate(examples) if not _is_general(x, self._variables)]
        self._expected = [expected.get(each, Expected()) for each in self._variables]
        limits = [
            sizes.upper_limit(sizes.sizes_of(examples[at])[axis])
            for at, axis in self._variables.values()
        ]
        bounds = zip((each.least_bound for each in self._expected), limits, strict=True)
        self._history = SizeHistory({(0, axis): each for axis, each in enumerate(bounds)})
        self._plans = plan_cache(_PLANS_KEPT, _retained_bytes)
        self._version = 0  # of the history, when the plans for sizes that vary were made
        self._plan_count = 0
        self._why_exact = "its sizes, strides or numbers keep changing"
        self._lock = fork_safe_lock()

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        values = tuple(
            [
                each.shape[axis] if isinstance(each := arguments[at], torch.Tensor) else each
                for at, axis in self._variables.values()
            ]
        )
        with self._lock:
            # A GPU's plan for sizes that vary would pad and crop its tensors on the host.
            plan = self._general_plan(arguments, values) if values and not self._gpu else None
            plan = plan or self._exact_plan(arguments)
        began = time.perf_counter()
        results = plan.run(arguments, values)
        plan.seconds_run += time.perf_counter() - began
        return results

    def _exact_plan(self, arguments: Sequence[Any]) -> Specialization:
        signatures = tuple(map(signature_of, arguments))
        key = signatures, torch.get_num_threads()
        if not (plans := self._plans.get(key)):
            # Only a search finds out whether a user's kernel is the faster one.
            may_search = not self._plan_count and bool(RegistrySnapshot.current().patterns)
            plans = self._plans[key] = [self._specialize(signatures, (), may_search)]
        elif plans[0].seconds_run > _SECONDS_BEFORE_SEARCH and plans[0].awaits_search:
            plans[0] = self._specialize(signatures, (), may_search=True)
        return plans[0]

    def _general_plan(
        self, arguments: Sequence[Any], values: tuple[int, ...]
    ) -> Specialization | None:
        """None if no size varies, or none can."""
        history = self._history
        if not self._plan_count:
            pairs = zip(self._expected, values, strict=True)
            history.note([tuple(x.earlier or max(value, 0) for x, value in pairs)])
        shapes = [tuple([max(value, 0) for value in values])]
        (noted,) = history.note(shapes)
        if None not in noted:
            return None
        if self._version != history.version:
            self._version = history.version
            self._plans.clear()
        known = tuple([None if x is None else v for x, v in zip(noted, values, strict=True)])
        exact = tuple([signature_of(arguments[at]) for at in self._exact])
        key = known, exact, torch.get_num_threads()
        plans = self._plans.get(key, [])
        if plan := next((each for each in plans if each.accepts(values)), None):
            return plan
        (symbolic,) = history.symbolic(shapes)
        variables = [x if v is None else v for x, v in zip(symbolic, known, strict=True)]
        try:
            plan = self._specialize(self._signatures(arguments, variables), variables)
        except FixedSize as error:
            history.pin(error.guards)
            self._why_exact = str(error)
        except Exception as error:  # If the fault is in the arguments, the exact plan raises too.
            history.pin()
            self._why_exact = f"it fails on sizes that vary ({error})"
        else:
            self._plans[key] = [plan, *plans][:_PLANS_KEPT]
            return plan
        return self._general_plan(arguments, values)

    def _signatures(self, arguments: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        known = dict(zip(self._variables, variables, strict=True))
        return [
            signature_of(x) if at in self._exact else general_signature(x, example_of(node), known)
            for at, (x, node) in enumerate(zip(arguments, self._subgraph.inputs, strict=True))
        ]

    def _specialize(
        self, signatures: Sequence[Any], variables: Sequence[Any], may_search: bool = False
    ) -> Specialization:
        options = self._options.for_freeze(self._gpu)
        has_budget = options["tune"] is not None or settings.current().tune is not None
        if awaits_search := not (has_budget or may_search):
            options["tune"] = 0
        self._plan_count += 1
        if self._plan_count == _TOO_MANY_PLANS:
            message = _KEEPS_PLANNING.format(_TOO_MANY_PLANS, self._why_exact)
            warnings.warn(message, ZyxcWarning, stacklevel=2)
        with on_pytorchs_threads(torch.get_num_threads()):
            plan = Specialization(self._subgraph, signatures, variables, options)
        plan.awaits_search = awaits_search
        return plan


def _retained_bytes(plans: list[Specialization]) -> int:
    return sum(plan.retained_bytes for plan in plans)


def _is_general(example: Any, variables: Mapping[Expression, Any]) -> bool:
    if isinstance(example, torch.Tensor):
        return any(isinstance(each, torch.SymInt) for each in (*example.shape, *example.stride()))
    return isinstance(example, SYMBOLIC) and sizes.follows_from(example.node.expr, variables)
