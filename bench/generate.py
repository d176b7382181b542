"""Race distilgpt2's `generate` under torch.compile against eager PyTorch, with default options.

python -m bench.generate                warm up on two prompts, then race on others of new lengths

The key-value cache is transformers' default, which grows by a token at each step.
"""

import statistics
import sys
import time

import torch
import transformers

from bench import machine
from bench.arguments import count, parser_for
from bench.generation import greedy_tokens
from bench.plans import noted_plans
from examples import distilgpt2
from zyxc import settings

_SENTENCE = "The best thing about a compiler is that it reads every line, and forgets nothing. "


def _parse():
    parser = parser_for("-m bench.generate", __doc__)
    add = parser.add_argument
    add("--model", default=distilgpt2.MODEL, help="a folder, or a name on the Hub")
    add("--warm-up", type=count, nargs="+", default=[8, 12], help="these prompts' lengths")
    add("--prompts", type=count, nargs="+", default=[5, 23, 70, 150], help="the new lengths")
    add("--tokens", type=count, default=32, help="to add to each prompt (default: 32)")
    add("--rounds", type=count, default=5, help="turns for each contender (default: 5)")
    return parser.parse_args()


def _race(compiled, eager, prompt, options):
    """Whether the tokens are equal. A contender's time includes reading the prompt."""
    rates, written = {compiled: [], eager: []}, set()
    for _ in range(options.rounds):
        for model, own in rates.items():
            began = time.perf_counter()
            written.add(tuple(greedy_tokens(model, prompt, options.tokens)))
            own.append(options.tokens / (time.perf_counter() - began))
    ours, theirs = map(statistics.median, rates.values())
    print(
        f"prompt of {len(prompt)}: {'equal' if len(written) == 1 else 'DIFFERENT'} tokens; "
        f"zyxc {ours:.1f} a second, eager {theirs:.1f} ({ours / theirs:.2f}×)"
    )
    return len(written) == 1


def main():
    options, threads = _parse(), settings.current().threads
    torch.set_num_threads(threads)
    load = transformers.AutoModelForCausalLM.from_pretrained
    compiled, eager = (load(options.model, dtype=torch.float32) for _ in range(2))
    compiled.forward = torch.compile(compiled.forward, backend="zyxc")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = tokenizer.encode(_SENTENCE * max(*options.warm_up, *options.prompts), verbose=False)
    print(f"{machine.describe()}, {threads} threads, transformers {transformers.__version__}")
    with noted_plans() as plans:
        began = time.perf_counter()
        for length in options.warm_up:
            greedy_tokens(compiled, text[:length], options.tokens)
        print(f"warmed up in {time.perf_counter() - began:.1f} s, with {len(plans)} plans")
    with noted_plans() as plans:
        agreed = [_race(compiled, eager, text[:length], options) for length in options.prompts]
    print(f"{len(plans)} plans after that")
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
