"""Device placement: one extraction over all devices' kernels and copies."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from zyxc.backends.devices import HOST, backend_for
from zyxc.backends.multi_device import MultiDeviceRunner
from zyxc.backends.protocol import Backend
from zyxc.graph.program import Program
from zyxc.graph.sizes.callers import warn_user
from zyxc.plan.devices import auto_placement_obstacle, devices_for, spanning_obstacle
from zyxc.plan.explain.fast_math import fast_rules_used, math_note
from zyxc.plan.extract.costs import Costs
from zyxc.plan.fusion.saturated import SaturatedProgram
from zyxc.plan.options import Options
from zyxc.plan.patterns import registry
from zyxc.plan.placement import copies
from zyxc.plan.placement.joint import JointExtraction, Placed, Placement
from zyxc.plan.placement.stages import Partition
from zyxc.plan.plan import Plan, duration
from zyxc.plan.tuning.refinement import DEFAULT_BUDGET
from zyxc.tune.tunable import Tunable
from zyxc.tune.tuner import Tuner

_MEASURING_ROUNDS = 3


def plan_across_devices(
    program: Program, options: Options, plan_on: Callable[[Program, Options], Plan]
) -> Plan:
    """The fastest of each device's own plan and the best plan that spans several.

    Inputs are taken to come from the host, and outputs to be read there.
    """
    devices = devices_for(program, options)
    if obstacle := auto_placement_obstacle(program, options):
        plan = plan_on(program, dataclasses.replace(options, device=devices[0]))
        return _with_notes(plan, f"Placement: all on {devices[0]}, since {obstacle}.")
    options = dataclasses.replace(options, tune=options.tune and options.tune / (len(devices) + 1))
    whole = [device for device in devices if not _backends([device], options)[device].is_partial]
    plans = {d: plan_on(program, dataclasses.replace(options, device=d)) for d in whole}
    seconds = {device: _single_device_seconds(program, plan) for device, plan in plans.items()}
    placement, joint, trials, _ = _spanning(program, options, devices)
    trials += sum(plan.trials for plan in plans.values())
    if joint:
        plans[joint.device], seconds[joint.device] = joint, joint.seconds
    with_forced = [device for device, plan in plans.items() if _has_forced(plan)]
    best = min(with_forced or seconds, key=seconds.__getitem__)
    compared = ", ".join(f"{device} {duration(each)}" for device, each in seconds.items())
    notes = [f"Placement: {best}. Kernels and copies add up to: {compared}."]
    if with_forced:
        notes.append(f"Only {', '.join(with_forced)} could be chosen, as a pattern is forced.")
    if placement.fallback:
        notes.append(f"Fallback: no plan spans devices, as {placement.fallback}.")
    return _with_notes(dataclasses.replace(plans[best], trials=trials), *notes)


def plan_with_host(
    program: Program, options: Options, plan_on: Callable[[Program, Options], Plan]
) -> Plan:
    """For a partial device: it gets all that it can take, and the host runs the rest."""
    device = options.device
    on_host = functools.cache(lambda: plan_on(program, dataclasses.replace(options, device=HOST)))
    obstacle = spanning_obstacle(program, options)
    if any(each.is_forced for each in registry.active_patterns()) and _has_forced(on_host()):
        obstacle = "a pattern is forced"
    if obstacle:
        warn_user(note := f"Fallback: this runs on {HOST} and not on {device}, since {obstacle}.")
        return _with_notes(on_host(), note)
    placement, plan, trials, joint = _spanning(program, options, [HOST, device], offloads=True)
    left = [candidate for candidate, where in placement.repeated if where == HOST]
    count = len(placement.repeated)
    note = (
        f"Placement: {device} runs {count - len(left)} of {count} kernels, and {HOST} any others."
    )
    if reasons := sorted(set(filter(None, (joint.obstacle(each, device) for each in left)))):
        note += f" {device} cannot take: {', '.join(reasons)}."
    notes = [note, f"Fallback: {placement.fallback}."] if placement.fallback else [note]
    return _with_notes(dataclasses.replace(plan, trials=trials) if plan else on_host(), *notes)


def _has_forced(plan: Plan) -> bool:
    forced = {entry.name for entry in registry.active_patterns() if entry.is_forced}
    return any(kernel.pattern in forced for kernel in plan.kernels)


def _backends(devices: Sequence[str], options: Options) -> dict[str, Backend]:
    return {d: backend for d in devices if (backend := backend_for(d, options.settings))}


class _Spanning(NamedTuple):
    placement: Placement
    plan: Plan | None  # unless it is all on a device that has plans of its own
    trials: int
    extraction: JointExtraction


def _spanning(
    program: Program, options: Options, devices: Sequence[str], offloads: bool = False
) -> _Spanning:
    backends = _backends(devices, options)
    # One e-graph and one choice of layouts serve all devices, so a copy only moves bytes.
    saturated = SaturatedProgram(program, options)
    values = saturated.values()
    problems = {device: saturated.problem(values, backend) for device, backend in backends.items()}
    with contextlib.ExitStack() as stack:
        tuners = {d: stack.enter_context(Tuner(b, options.settings)) for d, b in backends.items()}
        costs = {device: Costs(tuner) for device, tuner in tuners.items()}
        joint = JointExtraction(problems, costs)
        best = functools.partial(joint.best, offloads)
        placement = _best_placement(best, tuners, costs, options.tune)
        trials, used_devices = sum(each.trials for each in tuners.values()), placement.devices
        if len(used_devices) < 2 and not any(backends[each].is_partial for each in used_devices):
            return _Spanning(placement, None, trials, joint)
        plan = _joint_plan(placement, Partition(placement, problems, costs), backends)
        placed = (step for step in placement.steps if isinstance(step, Placed))
        used = fast_rules_used(saturated.alternatives, ((c, costs[d]) for c, d in placed))
        plan = _with_notes(plan, math_note(options.math, used))
        return _Spanning(placement, plan, trials, joint)


def _with_notes(plan: Plan, *notes: str) -> Plan:
    return dataclasses.replace(plan, notes=(*notes, *plan.notes))


def _single_device_seconds(program: Program, plan: Plan) -> float:
    """The seconds of one device's plan, with the copies of its inputs and outputs."""
    kept = {*program.invariant, *(slot for slot, _ in program.updates)}
    nodes = program.nodes()
    given = (nodes[slot] for slot in range(program.input_count) if slot not in kept)
    return (
        sum(kernel.seconds for kernel in plan.kernels)
        + sum(copies.copy_seconds(HOST, plan.device, node.nbytes) for node in given)
        + sum(copies.copy_seconds(plan.device, HOST, nodes[at].nbytes) for at in program.outputs)
    )


def _joint_plan(
    placement: Placement, partition: Partition, backends: Mapping[str, Backend]
) -> Plan:
    return Plan(
        device="+".join(placement.devices),
        kernels=tuple(partition.kernels),
        setup=tuple(partition.setup),
        peak_bytes=partition.executable.peak_bytes,
        seconds=sum(kernel.seconds for kernel in partition.kernels),
        greedy_seconds=None,
        measured=False,
        notes=(
            f"{len(partition.executable.stages)} stages, with any state on {placement.home}.",
            "A plan that spans devices has generated kernels only, and no patterns.",
        ),
        runner=functools.partial(MultiDeviceRunner, partition.executable, backends),
    )


def _best_placement(
    best: Callable[[], Placement],
    tuners: Mapping[str, Tuner],
    costs: Mapping[str, Costs],
    budget: float | None,
) -> Placement:
    """Extract and measure the chosen kernels, until extraction chooses no unmeasured one."""
    deadline = time.monotonic() + (DEFAULT_BUDGET if budget is None else budget)
    for _ in range(_MEASURING_ROUNDS):
        placement, unmeasured = best(), dict[str, list[Tunable]]()
        for candidate, device in placement.repeated:
            if candidate.kernel and not costs[device].of(candidate.kernel).measured:
                unmeasured.setdefault(device, []).append(candidate.kernel)
        if not unmeasured or time.monotonic() >= deadline:
            return placement
        for device, kernels in unmeasured.items():
            tuners[device].measure(list(dict.fromkeys(kernels)), deadline)
            costs[device].invalidate(kernels)
    return best()
