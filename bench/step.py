"""Freeze one workload with your own cache and settings, as a user's script would.

python bench/step.py gpt            prints the trials that the freeze took, and the time of a step
zyxc tune bench/step.py gpt --budget 600 --freezes 1
"""

import hashlib
import sys
from pathlib import Path

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from bench.arguments import parser_for
from bench.contenders import Entry, with_zyxc
from bench.worker import endless, median_step
from bench.workloads import SCALES, WORKLOADS, Problem
from zyxc import settings


def main():
    parser = parser_for("bench/step.py", __doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("scale", nargs="?", choices=SCALES, default=SCALES[0])
    parser.add_argument("--seconds", type=settings.seconds, default=3.0, help="of replays to time")
    options = parser.parse_args()
    entry = Entry("zyxc", options.workload, options.scale, settings.current().threads)
    problem = Problem(options.workload, options.scale)
    (weights, _), batches = problem.sketch(), problem.batches()
    frozen = with_zyxc.freeze(entry, problem, weights, batches[0])
    step, batches = with_zyxc.replaying(frozen, problem, batches)
    median = median_step(step, endless(problem, batches), options.seconds)
    kernels = frozen.plan.kernels
    code = hashlib.sha256("".join(kernel.source for kernel in kernels).encode()).hexdigest()[:12]
    print(
        f"{problem.name}: {frozen.plan.trials} trials, {len(kernels)} kernels with code {code}, "
        f"{median * 1e3:.4g} ms a step"
    )


if __name__ == "__main__":
    main()
