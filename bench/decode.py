"""A Llama writing one token a step, with its weights in F32, BF16, Q8_0 and Q4_0.

python -m bench.decode              each format, against the rate at which memory can be read
python -m bench.decode Q4_0 --plan  also prints the plan
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

import zyxc
from bench import machine
from bench.arguments import count, parser_for
from examples import llama
from examples.published import config_of, file_of
from examples.writer import Writer
from zyxc import settings

FORMATS = "F32", "BF16", "Q8_0", "Q4_0"
_PROMPT = [504, 1450, 2915, 563, 253, 25316, 314]


def write_gguf(model, path, kind):
    """As llama.cpp converts it: matrices in `kind`, and each head's rotary pairs side by side."""
    config, kind = config_of(model), gguf.GGMLQuantizationType[kind]
    width = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    for name, tensor in zyxc.load_weights(file_of(model, "model.safetensors")).items():
        array = tensor.numpy().astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            array = (
                array.reshape(-1, 2, width // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
            )
        own = kind if array.ndim > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(llama.gguf_name(name), gguf.quantize(array, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _parse(arguments):
    parser = parser_for("-m bench.decode", __doc__)
    add = parser.add_argument
    add("formats", nargs="*", metavar="FORMAT", default=FORMATS, help=", ".join(FORMATS))
    add("--model", default=llama.MODEL, help="a folder, or a name on the Hub")
    add("--tokens", type=count, default=32, help="in each turn (default: 32)")
    add("--rounds", type=count, default=7, help="turns for each format (default: 7)")
    add("--plan", action="store_true", help="print each plan")
    return parser.parse_args(arguments)


def _loaded(kind, options):
    """A writer, and the bytes of the weights and of everything that its step holds."""
    with tempfile.TemporaryDirectory(prefix="zyxc-bench-") as folder:
        write_gguf(options.model, path := Path(folder, "model.gguf"), kind)
        writer = Writer(llama.Llama(options.model, path), len(_PROMPT) + options.tokens)
        nbytes = path.stat().st_size
    if options.plan:
        print(writer.step.explain())
    executable = writer.step._plan.executable
    return writer, nbytes, executable.bytes_of("input") + executable.peak_bytes


def _seconds_a_token(writer, prompt):
    times = [time.perf_counter() for _ in writer.continuation(prompt)]
    return statistics.median(b - a for a, b in itertools.pairwise(times))


def main(arguments=None):
    options, threads = _parse(arguments), settings.current().threads
    loaded = {kind: _loaded(kind, options) for kind in options.formats}
    prompt = [token % config_of(options.model)["vocab_size"] for token in _PROMPT]
    floats = np.ones(max(1 << 27, *(nbytes // 4 for _, nbytes, _ in loaded.values())), np.float32)
    rates, times = [], {kind: [] for kind in loaded}
    for _ in range(options.rounds):
        time.sleep(0.01)  # zyxc's threads stop spinning.
        rates.append(max(machine.bandwidth(threads, floats) for _ in range(3)))
        for kind, (writer, *_) in loaded.items():
            times[kind].append(_seconds_a_token(writer, prompt))
    rate = statistics.median(rates)
    print(f"{machine.describe()}, {threads} threads; memory is read at {rate / 1e9:.1f} GB/s")
    print("format  tokens a second  GB/s  of bandwidth     file, MiB  in all, MiB")
    for kind, (_, nbytes, held) in loaded.items():
        speed = 1 / statistics.median(times[kind])
        print(
            f"{kind:6}  {speed:15.1f}  {speed * nbytes / 1e9:4.1f}  {speed * nbytes / rate:12.0%}"
            f"  {nbytes / 2**20:12.0f}  {held / 2**20:11.0f}"
        )


if __name__ == "__main__":
    main()
