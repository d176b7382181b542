"""`device="auto"`: candidates on every device, and the copies between them, in one extraction."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping

from zyxc.backends.devices import HOST, backend_for, canonical_device, devices_for_auto
from zyxc.backends.protocol import Backend
from zyxc.backends.split import SplitRunner
from zyxc.egraph import explore
from zyxc.graph.program import Program
from zyxc.plan.assembly import Problem
from zyxc.plan.candidates import Kernels
from zyxc.plan.costs import Costs
from zyxc.plan.options import Options
from zyxc.plan.outputs import ends_of
from zyxc.plan.placement import copies
from zyxc.plan.placement.joint import Joint, Placement
from zyxc.plan.placement.stages import Staging
from zyxc.plan.plan import Plan, duration
from zyxc.plan.search import DEFAULT_BUDGET
from zyxc.plan.values import Values
from zyxc.tune.tunable import Tunable
from zyxc.tune.tuner import Tuner

_MEASURING_ROUNDS = 3


def plan_across(
    program: Program, options: Options, plan_on: Callable[[Program, Options], Plan]
) -> Plan:
    """The fastest of each device's own plan and the best plan that spans several.

    Inputs are taken to come from the host, and outputs to be read there.
    """
    devices = devices_for_auto()
    if len(devices) == 1 or program.collectives:
        why = "there is no real GPU" if len(devices) == 1 else "it has collectives"
        device = canonical_device(None)
        plan = plan_on(program, dataclasses.replace(options, device=device))
        return _noted(plan, f"Placement: all on {device}, since {why}.")
    options = dataclasses.replace(options, tune=options.tune and options.tune / (len(devices) + 1))
    plans = {d: plan_on(program, dataclasses.replace(options, device=d)) for d in devices}
    seconds = {device: _alone(program, plan) for device, plan in plans.items()}
    backends = {d: backend for d in devices if (backend := backend_for(d, options.settings))}
    problems = _problems(program, options, backends)
    with contextlib.ExitStack() as stack:
        tuners = {d: stack.enter_context(Tuner(b, options.settings)) for d, b in backends.items()}
        costs = {device: Costs(tuner) for device, tuner in tuners.items()}
        placement = _extracted(Joint(problems, costs), tuners, costs, options.tune)
        trials = sum(plans[device].trials + tuners[device].trials for device in devices)
        if len(placement.devices) > 1:
            plan = _spanning(placement, Staging(placement, problems, costs), backends)
            plans[plan.device], seconds[plan.device] = plan, plan.seconds
    best = min(seconds, key=seconds.__getitem__)
    compared = ", ".join(f"{device} {duration(each)}" for device, each in seconds.items())
    notes = [f"Placement: {best}. Kernels and copies add up to: {compared}."]
    notes += [f"Fallback: no plan spans devices, as {why}." for why in [placement.fallback] if why]
    return _noted(dataclasses.replace(plans[best], trials=trials), *notes)


def _noted(plan: Plan, *notes: str) -> Plan:
    return dataclasses.replace(plan, notes=(*notes, *plan.notes))


def _alone(program: Program, plan: Plan) -> float:
    kept = {*program.steady, *(slot for slot, _ in program.updates)}
    nodes = program.nodes()
    given = (nodes[slot] for slot in range(program.input_count) if slot not in kept)
    return (
        sum(kernel.seconds for kernel in plan.kernels)
        + sum(copies.copy_seconds(HOST, plan.device, node.nbytes) for node in given)
        + sum(copies.copy_seconds(plan.device, HOST, nodes[at].nbytes) for at in program.outputs)
    )


def _spanning(placement: Placement, staging: Staging, backends: Mapping[str, Backend]) -> Plan:
    return Plan(
        device="+".join(placement.devices),
        kernels=tuple(staging.kernels),
        setup=tuple(staging.setup),
        peak_bytes=staging.split.peak_bytes,
        seconds=sum(kernel.seconds for kernel in staging.kernels),
        greedy_seconds=None,
        measured=False,
        notes=(
            f"{len(staging.split.stages)} stages, with any state on {placement.home}.",
            "A plan that spans devices has generated kernels only, and no patterns.",
        ),
        runner=functools.partial(SplitRunner, staging.split, backends),
    )


def _problems(
    program: Program, options: Options, backends: Mapping[str, Backend]
) -> dict[str, Problem]:
    """One e-graph and one choice of layouts serve all devices, so a copy only moves bytes."""
    nodes = program.nodes()
    steady = frozenset(nodes[slot] for slot in program.steady)
    roots = [nodes[at] for at in program.results]
    alternatives = explore(nodes, roots, options.disable, steady=steady)
    value_at, pinned = ends_of(program, nodes, alternatives)
    results = [value_at[at] for at in program.results]
    values = Values(alternatives, results, map(alternatives.canonical.__getitem__, steady), pinned)
    return {d: Problem(program, value_at, values, Kernels(b)) for d, b in backends.items()}


def _extracted(
    joint: Joint, tuners: Mapping[str, Tuner], costs: Mapping[str, Costs], budget: float | None
) -> Placement:
    """Extract, and measure what that picks, until it picks nothing new."""
    deadline = time.monotonic() + (DEFAULT_BUDGET if budget is None else budget)
    for _ in range(_MEASURING_ROUNDS):
        placement, unmeasured = joint.best(), dict[str, list[Tunable]]()
        for candidate, device in placement.repeated:
            if candidate.kernel and not costs[device].of(candidate.kernel).measured:
                unmeasured.setdefault(device, []).append(candidate.kernel)
        if not unmeasured or time.monotonic() >= deadline:
            return placement
        for device, kernels in unmeasured.items():
            tuners[device].measure(list(dict.fromkeys(kernels)), deadline)
            costs[device].forget(kernels)
    return joint.best()
