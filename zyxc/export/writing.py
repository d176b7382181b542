"""A standalone plan and the present values of its tensors, as files that are known to build."""

from collections.abc import Sequence

from zyxc.backends.c.backend import CBackend
from zyxc.backends.c.toolchain import find_toolchain
from zyxc.backends.executable import join_sources
from zyxc.backends.protocol import CompileError
from zyxc.errors import BackendError
from zyxc.export import weights
from zyxc.export.folder import Destination, try_building
from zyxc.export.planning import Standalone, patterns_of
from zyxc.export.processor import processor_for
from zyxc.export.sources import Model, sources
from zyxc.settings import Settings
from zyxc.tensor import eager
from zyxc.tensor.tracing.trace import Trace


def write(
    destination: Destination,
    origin: str,
    labels: Sequence[str],
    trace: Trace,
    found: Standalone,
    settings: Settings,
) -> Model:
    every_kernel = join_sources(
        {code.symbol + code.digest: code for code in found.executable.codes}
    )
    model = Model(
        name=destination.name,
        origin=origin,
        labels=labels,
        program=found.program,
        padded=found.plan.padded,
        executable=found.executable,
        input_count=trace.input_count,
        output_count=trace.output_count,
        has_state=bool(trace.state),
        lanes=CBackend(settings).target.vector_bytes // 4,
        processor=processor_for(find_toolchain(settings.cc), every_kernel),
    )
    with destination.staging() as folder:
        for file, text in sources(model).items():
            (folder / file).write_text(text, "utf-8")
        try:
            try_building(folder, settings.cc)
        except CompileError as error:
            remedy = "try another --name, since the system may use this one"
            if "-custom-" in str(error) or "definition" in str(error):
                patterns = ", ".join(patterns_of(found.plan))
                remedy = f"mend the custom kernel, or --disable its pattern, one of {patterns}"
            raise BackendError(f"the exported C does not build ({error}); {remedy}") from None
        with eager.state_lock:
            nodes = [cell._node for cell in (*trace.state, *trace.held)]
        path = folder / f"{model.name}.weights"
        weights.write(path, model.program.digest, eager.arrays_of(nodes))
    return model
