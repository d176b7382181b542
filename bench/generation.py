"""Race examples/distilgpt2.py against transformers, after checking that their tokens are equal.

python -m bench.generation                  greedy text after a short and a long prompt
python -m bench.generation --plan           also prints zyxc's plan for one token
"""

import statistics
import sys
import time

import torch
import transformers

from bench import machine
from bench.arguments import count, parser_for
from examples import distilgpt2
from examples.writer import Writer
from zyxc import settings

_SENTENCE = "The best thing about a compiler is that it reads every line, and forgets nothing. "


def _parse(arguments):
    parser = parser_for("-m bench.generation", __doc__)
    add = parser.add_argument
    add("--model", default=distilgpt2.MODEL, help="a folder, or a name on the Hub")
    add("--prompts", type=count, nargs="+", default=[8, 192], help="their lengths in tokens")
    add("--tokens", type=count, default=64, help="to add to each prompt (default: 64)")
    add("--rounds", type=count, default=5, help="turns for each contender (default: 5)")
    add("--plan", action="store_true", help="print zyxc's plan")
    return parser.parse_args(arguments)


def greedy_tokens(reference, prompt, length):
    """What transformers adds to a prompt, with its own cache, and past any end of the text."""
    ids = torch.tensor([prompt])
    with torch.inference_mode():
        written = reference.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=length,
            do_sample=False,
            eos_token_id=None,
        )
    return written[0, len(prompt) :].tolist()


def _race(network, reference, prompt, options):
    """Whether the tokens are equal. A contender's time includes reading the prompt."""
    began = time.perf_counter()
    writer = Writer(network, len(prompt) + options.tokens)
    planning = time.perf_counter() - began
    contenders = {
        "zyxc": lambda: list(writer.continuation(prompt)),
        "transformers": lambda: greedy_tokens(reference, prompt, options.tokens),
    }
    ours, theirs = (write() for write in contenders.values())
    if ours != theirs:
        print(f"prompt of {len(prompt)}: the tokens differ\n  zyxc {ours}\n  transformers {theirs}")
        return False
    rates = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, write in contenders.items():
            began = time.perf_counter()
            rates[name].append(len(write()) / (time.perf_counter() - began))
    our_rate, their_rate = map(statistics.median, rates.values())
    if options.plan:
        print(writer.step.explain())
    print(
        f"prompt of {len(prompt)}: {len(ours)} equal tokens; zyxc {our_rate:.1f} a second, "
        f"transformers {their_rate:.1f} ({our_rate / their_rate:.2f}×); frozen in {planning:.1f} s"
    )
    return True


def main(arguments=None):
    options, threads = _parse(arguments), settings.current().threads
    torch.set_num_threads(threads)
    network = distilgpt2.GPT2(options.model)
    reference = transformers.GPT2LMHeadModel.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(distilgpt2.file_of(options.model, "tokenizer.json"))
    )
    text = tokenizer.encode(_SENTENCE * max(options.prompts))
    print(f"{machine.describe()}, {threads} threads, transformers {transformers.__version__}")
    agreed = [_race(network, reference, text[:length], options) for length in options.prompts]
    if not all(agreed):
        sys.exit(1)


if __name__ == "__main__":
    main()
