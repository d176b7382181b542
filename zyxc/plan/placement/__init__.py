"""`device="auto"`: candidates on every device, and the copies between them, in one extraction."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping

from zyxc.backends.devices import HOST, backend_for
from zyxc.backends.protocol import Backend
from zyxc.backends.split import SplitRunner
from zyxc.graph.program import Program
from zyxc.plan import registry
from zyxc.plan.costs import Costs
from zyxc.plan.devices import devices_for, obstacle_to_choosing
from zyxc.plan.exploration import Exploration
from zyxc.plan.options import Options
from zyxc.plan.placement import copies
from zyxc.plan.placement.joint import Joint, Placement
from zyxc.plan.placement.stages import Staging
from zyxc.plan.plan import Plan, duration
from zyxc.plan.search import DEFAULT_BUDGET
from zyxc.tune.tunable import Tunable
from zyxc.tune.tuner import Tuner

_MEASURING_ROUNDS = 3


def plan_across(
    program: Program, options: Options, plan_on: Callable[[Program, Options], Plan]
) -> Plan:
    """The fastest of each device's own plan and the best plan that spans several.

    Inputs are taken to come from the host, and outputs to be read there.
    """
    devices = devices_for(program, options)
    if obstacle := obstacle_to_choosing(program, options):
        plan = plan_on(program, dataclasses.replace(options, device=devices[0]))
        return _noted(plan, f"Placement: all on {devices[0]}, since {obstacle}.")
    options = dataclasses.replace(options, tune=options.tune and options.tune / (len(devices) + 1))
    plans = {d: plan_on(program, dataclasses.replace(options, device=d)) for d in devices}
    seconds = {device: _alone(program, plan) for device, plan in plans.items()}
    backends = {d: backend for d in devices if (backend := backend_for(d, options.settings))}
    # One e-graph and one choice of layouts serve all devices, so a copy only moves bytes.
    explored = Exploration(program, options.disable)
    values = explored.values()
    problems = {device: explored.problem(values, backend) for device, backend in backends.items()}
    with contextlib.ExitStack() as stack:
        tuners = {d: stack.enter_context(Tuner(b, options.settings)) for d, b in backends.items()}
        costs = {device: Costs(tuner) for device, tuner in tuners.items()}
        placement = _extracted(Joint(problems, costs), tuners, costs, options.tune)
        trials = sum(plans[device].trials + tuners[device].trials for device in devices)
        if len(placement.devices) > 1:
            plan = _spanning(placement, Staging(placement, problems, costs), backends)
            plans[plan.device], seconds[plan.device] = plan, plan.seconds
    forced = {entry.name for entry in registry.in_force() if entry.is_forced}
    obeying = [d for d, plan in plans.items() if any(k.pattern in forced for k in plan.kernels)]
    best = min(obeying or seconds, key=seconds.__getitem__)
    compared = ", ".join(f"{device} {duration(each)}" for device, each in seconds.items())
    notes = [f"Placement: {best}. Kernels and copies add up to: {compared}."]
    if obeying:
        notes.append(f"Only {', '.join(obeying)} could be chosen, as a pattern is forced.")
    if placement.fallback:
        notes.append(f"Fallback: no plan spans devices, as {placement.fallback}.")
    return _noted(dataclasses.replace(plans[best], trials=trials), *notes)


def _noted(plan: Plan, *notes: str) -> Plan:
    return dataclasses.replace(plan, notes=(*notes, *plan.notes))


def _alone(program: Program, plan: Plan) -> float:
    """The seconds of one device's plan, with the copies of its inputs and outputs."""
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
