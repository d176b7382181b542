"""Which devices a program is planned for."""

from zyxc.backends.c.toolchain import MissingCompiler
from zyxc.backends.devices import AUTO, HOST, backend_for, canonical_device, devices_for_auto
from zyxc.graph.program import Program
from zyxc.plan.options import Options


def devices_for(program: Program, options: Options) -> list[str]:
    """The devices that each get a plan of their own."""
    if options.device != AUTO:
        return [options.device]
    if auto_placement_obstacle(program, options):
        return [canonical_device(None)]
    return devices_for_auto()


def auto_placement_obstacle(program: Program, options: Options) -> str | None:
    """Why `device="auto"` has to use the default device, or None if it is free to choose."""
    if len(devices_for_auto()) == 1:
        return "there is no real GPU"
    return spanning_obstacle(program, options)


def spanning_obstacle(program: Program, options: Options) -> str | None:
    """Why no plan can span several devices."""
    if program.collectives:
        return "it has collectives"
    if options.memory is not None:
        return "it has a memory budget"
    if program.controls:
        return "it has a loop or a branch"
    try:
        backend_for(HOST, options.settings)
    except MissingCompiler:
        return "there is no C compiler"
    return None
