"""The kernels that one of CUDA's generators offers for a function."""

from tests.patterns.harness import freeze
from zyxc import settings
from zyxc.backends.devices import backend_for
from zyxc.backends.executable import Executable
from zyxc.plan.extract.search_space import SearchSpace
from zyxc.plan.fusion.saturated import SaturatedProgram
from zyxc.plan.options import Options
from zyxc.tune.verify.checker import argument_types


def offered(generator, function, arrays, **options):
    program = freeze(function, arrays, device="reference", **options)._trace.program()
    saturated = SaturatedProgram(program, Options.resolve(**options), has_views=False)
    problem = saturated.problem(saturated.values(), backend_for("cuda", settings.current()))
    candidates = SearchSpace.generated(problem).candidates
    return list(dict.fromkeys(each.kernel for each in candidates if each.generator == generator))


def with_gradients(function):
    """The last input weighs the squares of the result."""

    def step(tape, *inputs):
        result, sources = function(*inputs[:-1]), [x for x in inputs[:-1] if x.dtype.is_float]
        return [result, *tape.gradient((result * result * inputs[-1]).sum(), sources)]

    return step


def under(kernel, schedule):
    """As `faults_among` takes it."""
    executable = Executable.of_routine(kernel.routine(schedule), *argument_types(kernel.fused_op))
    return f"{kernel.fused_op.program}\nunder {schedule}", kernel.fused_op, executable
