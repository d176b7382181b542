"""Fine-tune all-MiniLM-L6-v2 on padded batches, in eager PyTorch and under torch.compile.

python -m bench.ragged                  100 batches of 16; compiling counts, from an empty cache
python -m bench.ragged --partial 5      and then a last batch of 5

Texts have log-normal lengths, as paragraphs and reviews do: a median of 64 tokens and a sigma of
0.6, cut at the model's 256. A batch is padded to its longest, which is about 180. The tokens and
the labels are random. Dropout is on, and the optimizer is AdamW.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import transformers

from bench import machine
from bench.arguments import count, parser_for
from bench.plans import noted_plans
from zyxc import settings

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 1e-3
_SIGMA, _SHORTEST, _LONGEST = 0.6, 4, 256


def _parse():
    parser = parser_for("-m bench.ragged", __doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a folder, or a name on the Hub")
    add("--batches", type=count, default=100, help="(default: 100)")
    add("--size", type=count, default=16, help="texts in a batch (default: 16)")
    add("--partial", type=count, help="texts in one more batch at the end")
    add("--median", type=count, default=64, help="of the texts' lengths (default: 64)")
    add("--seed", type=int, default=0, help="(default: 0)")
    return parser.parse_args()


def batches(options, vocabulary):
    random = np.random.default_rng(options.seed)
    for size in filter(None, [*[options.size] * options.batches, options.partial]):
        lengths = random.lognormal(np.log(options.median), _SIGMA, size)
        lengths = lengths.clip(_SHORTEST, _LONGEST).astype(int)
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        yield {
            "input_ids": torch.tensor(random.integers(1, vocabulary, mask.shape) * mask),
            "attention_mask": torch.tensor(mask),
            "labels": torch.tensor(random.integers(2, size=size)),
        }


def _fine_tune(options, is_compiled):
    """Each step's loss and seconds, and the number of plans."""
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(settings.current().threads)
    torch.manual_seed(options.seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    losses, seconds = [], []
    with noted_plans() as plans:
        began = time.perf_counter()
        run = torch.compile(model, backend="zyxc") if is_compiled else model
        for batch in batches(options, model.config.vocab_size):
            optimizer.zero_grad()
            loss = run(**batch).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            seconds.append(time.perf_counter() - began)
            began += seconds[-1]
    return losses, seconds, len(plans)


def _in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_fine_tune, *arguments).result()


def main():
    options = _parse()
    print(f"{machine.describe()}, {settings.current().threads} threads, torch {torch.__version__}")
    with tempfile.TemporaryDirectory(prefix="zyxc-bench-") as folder:
        os.environ["ZYXC_CACHE"] = folder
        ours, our_seconds, plans = _in_new_process(options, True)
    theirs, their_seconds, _ = _in_new_process(options, False)
    for name, seconds in (("zyxc", our_seconds), ("eager", their_seconds)):
        first = ", ".join(f"{each:.1f}" for each in seconds[:3])
        print(
            f"{name}: {sum(seconds):.1f} s in all; the first steps took {first} s, the median one "
            f"{statistics.median(seconds):.2f} s and the last {seconds[-1]:.2f} s"
        )
    difference = np.abs(np.subtract(ours, theirs)).max()
    print(
        f"{sum(their_seconds) / sum(our_seconds):.2f}× eager's speed, with {plans} plans; "
        f"losses within {difference:.1e}"
    )
    if not difference <= TOLERANCE:
        sys.exit(f"that is more than {TOLERANCE:g}")


if __name__ == "__main__":
    main()
