"""Which devices a program is planned for."""

from zyxc.backends.c.toolchain import MissingCompiler
from zyxc.backends.devices import AUTO, HOST, backend_for, canonical_device, devices_for_auto
from zyxc.graph.program import Program
from zyxc.plan.options import Options


def devices_for(program: Program, options: Options) -> list[str]:
    """The devices that each get a plan of their own."""
    if options.device != AUTO:
        return [options.device]
    if obstacle_to_choosing(program, options):
        return [canonical_device(None)]
    return devices_for_auto()


def obstacle_to_choosing(program: Program, options: Options) -> str | None:
    """Why `device="auto"` must take the default device, if it must."""
    if len(devices_for_auto()) == 1:
        return "there is no real GPU"
    if program.collectives:
        return "it has collectives"
    try:
        backend_for(HOST, options.settings)
    except MissingCompiler:
        return "there is no C compiler"
    return None
