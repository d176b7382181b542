"""Race attention that is written out in plain ops against torch.compile and JAX.

python -m bench.attention                       every form, forward and then with its gradients
python -m bench.attention alibi --tokens 512    one form, at another length
"""

import os
import sys
import tempfile

from bench import machine, report
from bench.arguments import add_release, add_turns, count, parser_for
from bench.attention_forms import FORMS, HEAD_SIZE, HEADS, TOLERANCES
from bench.attention_worker import FRAMEWORKS
from bench.contenders import RELEASE, Entry
from bench.race import Outcome, compete
from bench.workloads import TOLERANCE
from zyxc import settings

PASSES = {"forward": 1, "backward": 3}  # with their FLOP, as multiples of the forward pass's


def _parse():
    parser = parser_for("-m bench.attention", __doc__)
    add, peers = parser.add_argument, [name for name in FRAMEWORKS if "zyxc" not in name]
    add("forms", nargs="*", metavar="FORM", help=", ".join(FORMS))
    add("--tokens", type=count, default=2048, help="(default: 2048)")
    add("--passes", nargs="+", choices=PASSES, default=PASSES, help="backward includes forward")
    add("--peers", nargs="*", choices=peers, default=peers)
    add_release(parser)
    add("--tune", type=settings.seconds, metavar="SECONDS", help="zyxc's budget for each race")
    add_turns(parser, seconds=0.5)
    options = parser.parse_args()
    if unknown := [name for name in options.forms if name not in FORMS]:
        parser.error(f"there is no form {unknown[0]!r}; choose from {', '.join(FORMS)}")
    return options


def _race(form, direction, threads, options):
    contenders = ["zyxc", *dict.fromkeys(options.peers), *([RELEASE] if options.release else [])]
    name, scale = f"{form} {direction}", str(options.tokens)
    flops = PASSES[direction] * 4 * HEADS * HEAD_SIZE * options.tokens**2
    outcome = Outcome(name, scale, flops, tolerance=TOLERANCES.get(form, TOLERANCE))
    with tempfile.TemporaryDirectory(prefix="zyxc-bench-") as folder:
        entry = Entry(
            "zyxc", name, scale, threads, options.tune, folder=folder, release=options.release
        )
        compete(outcome, entry, contenders, options.rounds, options.turn, "bench.attention_worker")
    return outcome


def main():
    options, threads = _parse(), settings.current().threads
    os.environ["ZYXC_MATH"] = "strict"
    outcomes, peak = [], machine.peak_flops(threads)
    for form in options.forms or FORMS:
        for direction in options.passes:
            outcomes.append(_race(form, direction, threads, options))
            print(report.table(outcomes[-1:], peak), file=sys.stderr)
    print(f"{machine.describe()}, {threads} threads, peak {peak / 1e9:.0f} GFLOP/s")
    print(f"{HEADS} heads of {HEAD_SIZE}, {options.tokens} tokens")
    print("", report.table(outcomes, peak), "", report.LEGEND, report.summary(outcomes), sep="\n")
    sys.exit(any(outcome.failures for outcome in outcomes))


if __name__ == "__main__":
    main()
