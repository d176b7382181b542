"""Running kernels against the interpreter, on any backend."""

from zyxc.tune.bench import Bench, Rejected


def faults_among(kernels, backend, is_strict=False):
    """The kernels that give wrong values, or that touch the guard zones around their buffers."""
    found = []
    for title, piece, executable in kernels:
        bench, runner = Bench(piece, is_strict), backend.load(executable)
        bench.bind(runner)
        try:
            bench.check(runner, limit=0)
            bench.check_memory()
        except Rejected as rejection:
            found.append(f"{title}: {rejection.verdict.value}, {rejection.detail}")
    return found
