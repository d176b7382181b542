"""Race LoRA on a Llama against eager PyTorch, for time and for memory.

Both train adapters of rank 8 on queries and values, from weights in F32, on 2×64 tokens.
Their second batch is a partial one.
"""

import sys
import tempfile
from pathlib import Path

from bench import machine, report
from bench.arguments import add_turns, parser_for
from bench.contenders import Entry
from bench.lora_worker import LENGTH, ROWS
from bench.race import Outcome, compete
from examples import llama
from examples.published import file_of
from zyxc import load_weights, settings


def main(arguments=None):
    parser = parser_for("-m bench.lora", __doc__)
    parser.add_argument("--model", default=llama.MODEL, help="a folder, or a name on the Hub")
    parser.add_argument("--tune", type=settings.seconds, metavar="SECONDS", help="zyxc's budget")
    add_turns(parser, seconds=1.0)
    options, threads = parser.parse_args(arguments), settings.current().threads
    file_of(options.model, "config.json")
    model = Path(file_of(options.model, "model.safetensors")).parent
    weights = sum(each.numel() for each in load_weights(model).values())
    outcome = Outcome("lora", str(model), 4 * weights * ROWS * LENGTH)
    with tempfile.TemporaryDirectory(prefix="zyxc-bench-") as folder:
        entry = Entry("zyxc", "lora", str(model), threads, options.tune, folder=folder)
        compete(
            outcome, entry, ["zyxc", "torch"], options.rounds, options.turn, "bench.lora_worker"
        )
    peak = machine.peak_flops(threads)
    print(f"{machine.describe()}, {threads} threads, peak {peak / 1e9:.0f} GFLOP/s")
    print("", report.table([outcome], peak), "", report.LEGEND, sep="\n")
    sys.exit(bool(outcome.failures))


if __name__ == "__main__":
    main()
