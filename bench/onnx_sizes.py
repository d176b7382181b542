"""Race published ONNX files against ONNX Runtime, on sizes that the warm-up did not have.

python -m bench.onnx_sizes            MiniLM on mixed batches, and a piper voice on new sentences
python -m bench.onnx_sizes piper      one of them

A step is eight calls. The first step, which is the cold time, is the warm-up: other inputs, up to
the largest. zyxc fails if it plans after that. The voice draws no noise, so that both contenders
speak for equally long and their samples can be compared.
"""

import sys
import tempfile
from pathlib import Path

from bench import machine, report
from bench.arguments import add_turns, parser_for
from bench.contenders import Entry
from bench.race import Outcome, compete
from examples.published import file_of
from zyxc import settings

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# For each workload: a model on the Hub, its files, and how closely the results must agree.
_MODELS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", {"model.onnx": "onnx/model.onnx"}, 1e-4),
    "piper": ("rhasspy/piper-voices", {"model.onnx": _VOICE, "voice.json": f"{_VOICE}.json"}, 2e-3),
}


def _parse():
    parser = parser_for("-m bench.onnx_sizes", __doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"{' or '.join(_MODELS)} (default: both)")
    add("--tune", type=settings.seconds, metavar="SECONDS", help="zyxc's budget for each plan")
    add_turns(parser, seconds=2)
    options = parser.parse_args()
    if unknown := set(options.workloads) - _MODELS.keys():
        parser.error(f"there is no workload {min(unknown)}; choose {' or '.join(_MODELS)}")
    return options


def _race(workload, options, threads):
    model, files, tolerance = _MODELS[workload]
    with tempfile.TemporaryDirectory(prefix="zyxc-bench-") as folder:
        for name, published in files.items():
            Path(folder, name).symlink_to(file_of(model, published).absolute())
        entry = Entry("zyxc", workload, "mixed", threads, options.tune, folder=folder)
        outcome = Outcome(workload, entry.scale, flops=0, tolerance=tolerance)
        contenders, module = ["zyxc", "onnxruntime"], "bench.onnx_sizes_worker"
        compete(outcome, entry, contenders, options.rounds, options.turn, module)
    return outcome


def main():
    options, threads = _parse(), settings.current().threads
    outcomes = [_race(workload, options, threads) for workload in options.workloads or _MODELS]
    print(f"{machine.describe()}, {threads} threads; eight calls a step")
    print("", report.table(outcomes, peak_flops=0), "", report.LEGEND, sep="\n")
    sys.exit(any(outcome.failures for outcome in outcomes))


if __name__ == "__main__":
    main()
