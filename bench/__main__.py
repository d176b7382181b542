"""Race zyxc against its peers or look into its plan for one workload.

python -m bench                   every workload
python -m bench mlp gpt --odd     some, at sizes that suit no vector width
python -m bench --gpu             on the best real GPU, against PyTorch and torch.compile
python -m bench dispatch          the cost of a call: a one-element graph, against jax.jit
python -m bench profile gpt       zyxc alone, with your own cache; prints the plan
python -m bench search            the schedule search against random search, and with seeds
python -m bench.attention         attention in plain ops, in many spellings
python -m bench.planning          time to the first step, and how it grows with a program
python -m bench.sizes             one plan with sizes that vary, against one for each size
python -m bench.generation        distilgpt2's tokens and speed against transformers
python -m bench.guards            what jit's checks cost
python -m bench.load              memory in long loops, and speed on cores that are shared
"""

import json
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path

from bench import machine, report, search
from bench.arguments import add_release, add_turns, parser_for
from bench.contenders import DEFAULT_PEERS, GPU_PEERS, PEERS, RELEASE, VARIANTS, Entry, with_zyxc
from bench.race import race
from bench.worker import endless, median_step
from bench.workloads import GPU_SIZES, WORKLOADS, Problem
from zyxc import BackendError, settings
from zyxc.backends.devices import ON_HOST, backend_for, canonical_device
from zyxc.backends.gpu.platforms import real_gpus, survey
from zyxc.report.microbenchmarks import microbenchmark_for


def _parse():
    parser = parser_for("-m bench", __doc__)
    add = parser.add_argument
    peers = f"any of {', '.join(PEERS)}\n(default: all but tinygrad)"
    add("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add("--odd", dest="scale", action="store_const", const="odd", help="use the odd sizes")
    add("--tiny", dest="scale", action="store_const", const="tiny", help="only see that it runs")
    large = f"use sizes for a GPU, which {', '.join(GPU_SIZES)} have"
    add("--large", dest="scale", action="store_const", const="gpu", help=large)
    add("--precision", choices=["bf16"], help="for zyxc and PyTorch alike")
    add("--peers", nargs="*", choices=PEERS, metavar="PEER", help=peers)
    also = f"also race any of {', '.join(VARIANTS)}"
    add("--variants", nargs="*", default=[], choices=VARIANTS, metavar="NAME", help=also)
    add_release(parser)
    add("--tune", type=settings.seconds, metavar="SECONDS", help="zyxc's budget a workload")
    add("--math", choices=settings.MATH_MODES, default="strict", help="(default: strict)")
    add("--disable", action="append", default=[], metavar="NAME", help="a rule or pattern of zyxc")
    add("--gpu", nargs="?", const="", metavar="DEVICE", help="(default: the best real one)")
    add_turns(parser, seconds=0.5)
    add("--json", type=Path, metavar="FILE", help="also write the race's figures here")
    parser.set_defaults(scale="standard")
    options = parser.parse_intermixed_args()
    if options.gpu in ("profile", *WORKLOADS):  # as in `--gpu mlp`
        options.gpu, options.workloads = "", [options.gpu, *options.workloads]
    if options.release:
        options.variants = [*options.variants, RELEASE]
    options.profile = options.workloads[:1] == ["profile"]
    if options.profile:
        del options.workloads[0]
        if not options.workloads or options.json or options.peers or options.variants:
            parser.error("profile needs a workload, and takes no --json and no other contenders")
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    options.device = "c"
    if options.gpu is not None:
        try:
            options.device = canonical_device(options.gpu or next(iter(real_gpus()), "c"))
        except BackendError as error:
            parser.error(str(error))
        if options.device in ON_HOST:
            parser.error("--gpu: there is no real GPU here; an emulated one can be named")
        if not set(options.peers or ()) <= set(GPU_PEERS):
            parser.error(f"--gpu: the peers are {', '.join(GPU_PEERS)}")
    if options.precision and options.gpu is None and options.peers is None:
        options.peers = GPU_PEERS
    if options.precision and not set(options.peers or ()) <= set(GPU_PEERS):
        parser.error(f"--precision: the peers are {', '.join(GPU_PEERS)}")
    options.variants = variants = list(dict.fromkeys(options.variants))
    if "zyxc:warm" in variants and "zyxc:default" not in variants[: variants.index("zyxc:warm")]:
        parser.error("zyxc:warm starts from the cache of zyxc:default, so name that before it")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def _profile(entry, seconds):
    problem = Problem(entry.workload, entry.scale)
    (weights, flops), batches = problem.sketch(), problem.batches()
    started = time.perf_counter()
    frozen = with_zyxc.freeze(entry, problem, weights, batches[0])
    planning = time.perf_counter() - started
    step, batches = with_zyxc.replaying(frozen, problem, batches)
    median = median_step(step, endless(problem, batches), seconds)
    print(frozen.explain())
    print(
        f"{problem.name} ({problem.scale}): {median * 1e3:.4g} ms a step, "
        f"{flops / median / 1e9:.0f} GFLOP/s; traced and frozen in {planning:.1f} s"
    )


def _race_all(entries, options):
    first, usual = entries[0], DEFAULT_PEERS if options.gpu is None else GPU_PEERS
    if options.gpu is None:
        cpu, peak = machine.describe(), machine.peak_flops(first.threads)
    else:
        backend = backend_for(first.device, settings.current())
        cpu, peak = backend.description, microbenchmark_for(backend).flop_rate()
        cpu += " (emulated on the CPU, where PyTorch runs too)" * first.is_emulated
    peers = usual if options.peers is None else list(dict.fromkeys(options.peers))
    facts = {"command": sys.argv[1:], "cpu": cpu, "threads": first.threads, "peak_flops": peak}
    facts |= {"tune": first.tune, "math": options.math}
    outcomes = []
    for entry in entries:
        outcomes.append(race(entry, [*peers, *options.variants], options.rounds, options.turn))
        # A long run shows and keeps what it has so far.
        if len(entries) > 1:
            print(report.table(outcomes[-1:], peak), file=sys.stderr)
        if options.json:
            figures = facts | {"outcomes": list(map(asdict, outcomes))}
            options.json.write_text(json.dumps(figures, indent=1))
    budget = "its default search" if first.tune is None else f"{first.tune:g} s of tuning"
    without = f", without {', '.join(first.disable)}" if first.disable else ""
    print(f"{cpu}, {first.threads} threads, peak {peak / 1e9:.0f} GFLOP/s; {first.scale} sizes")
    print(f"zyxc starts from an empty cache with {options.math} math and {budget}{without}")
    print("", report.table(outcomes, peak), "", report.LEGEND, report.summary(outcomes), sep="\n")
    for line in report.low_precision(outcomes):
        print(line)
    return not any(outcome.failures for outcome in outcomes)


def _is_emulated(device):
    name, _, index = device.partition(":")
    return device not in ON_HOST and not survey(name).adapters[int(index or 0)].is_real


def main():
    if sys.argv[1:2] == ["search"]:
        search.main(sys.argv[2:])
        return
    options = _parse()
    threads = settings.current().threads
    usual = GPU_SIZES if options.scale == "gpu" else WORKLOADS
    names = options.workloads or [name for name in usual if name != "dispatch"]
    settled = options.scale, threads, options.tune, tuple(options.disable)
    place = {"device": options.device, "is_emulated": _is_emulated(options.device)}
    place["precision"] = options.precision
    entries = [Entry("zyxc", name, *settled, **place, release=options.release) for name in names]
    os.environ.update(ZYXC_BACKEND=options.device, ZYXC_MATH=options.math)
    if options.profile:
        for entry in entries:
            _profile(entry, options.rounds * options.turn)
    elif not _race_all(entries, options):
        sys.exit(1)


if __name__ == "__main__":
    main()
