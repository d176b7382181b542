"""Race all-MiniLM-L6-v2's published ONNX file against ONNX Runtime, after checking that they agree.

python -m bench.minilm                  check at several lengths, then race at 128 tokens
python -m bench.minilm --tokens 32      race at another length
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import zyxc
from bench import machine, report
from bench.arguments import add_turns, count, parser_for
from bench.contenders import Entry, with_onnxruntime
from bench.minilm_worker import sentences
from bench.race import Outcome, compete
from examples.published import file_of
from zyxc import settings

MODEL = "Xenova/all-MiniLM-L6-v2"
TOLERANCE = 1e-4


def _parse():
    parser = parser_for("-m bench.minilm", __doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a folder with onnx/model.onnx, or a name on the Hub")
    add("--check", type=count, nargs="*", default=[1, 7, 64, 128, 300], metavar="LENGTH")
    add("--tokens", type=count, default=128, help="the length to race at (default: 128)")
    add("--tune", type=settings.seconds, metavar="SECONDS", help="zyxc's budget for the race")
    add("--math", choices=settings.MATH_MODES, default="strict", help="(default: strict)")
    add_turns(parser, seconds=0.5)
    return parser.parse_args()


def largest_differences(path, lengths):
    """For each length, over a batch of two in which one sentence is padded."""
    model, session = zyxc.onnx.load(path, tune=0), with_onnxruntime.session_for(path, threads=1)
    for length in lengths:
        feeds = sentences(2, length, seed=length)
        feeds["attention_mask"][1, (length + 1) // 2 :] = 0
        yield length, np.abs(model(**feeds)[0].numpy() - session.run(None, feeds)[0]).max()


def main():
    options, threads = _parse(), settings.current().threads
    os.environ["ZYXC_MATH"] = options.math
    path = file_of(options.model, "onnx/model.onnx").absolute()
    for length, difference in largest_differences(path, options.check):
        print(f"{length} tokens: within {difference:.1e} of ONNX Runtime", flush=True)
        if not difference <= TOLERANCE:
            sys.exit(f"that is more than {TOLERANCE:g}")
    with tempfile.TemporaryDirectory(prefix="zyxc-bench-") as folder:
        Path(folder, "model.onnx").symlink_to(path)
        entry = Entry("zyxc", "minilm", str(options.tokens), threads, options.tune, folder=folder)
        outcome = Outcome(entry.workload, entry.scale, flops=0)
        contenders = ["zyxc", "onnxruntime"]
        compete(outcome, entry, contenders, options.rounds, options.turn, "bench.minilm_worker")
    print(f"{machine.describe()}, {threads} threads; one sentence of {options.tokens} tokens")
    print("", report.table([outcome], peak_flops=0), "", report.LEGEND, sep="\n")
    sys.exit(bool(outcome.failures))


if __name__ == "__main__":
    main()
