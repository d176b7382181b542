"""Run random programs under random plans on a device, and compare with the NumPy interpreter."""

import argparse
import contextlib
import itertools
import sys
import tempfile
import time

from tests.fuzz.campaign import Campaign
from tests.fuzz.catalogue import OPS
from tests.fuzz.plants import PLANTS
from tests.fuzz.sanitizers import SANITIZERS, runtime_of
from tests.fuzz.strategies import SIZES
from tests.fuzz.worker import Worker
from zyxc import BackendError
from zyxc.backends.devices import canonical_device
from zyxc.settings import MATH_MODES


def _arguments():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--device", default="c", help="or c+opencl, for plans that span both")
    parser.add_argument("--count", type=int, default=1000, help="distinct programs to run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS, help="use only these")
    parser.add_argument("--favor", nargs="+", choices=OPS, default=(), help="a third of all steps")
    parser.add_argument("--math", choices=MATH_MODES, default="strict")
    parser.add_argument("--sizes", choices=SIZES, default="mixed", help="whether they vary")
    parser.add_argument("--sanitize", choices=SANITIZERS, help="address includes UBSan")
    parser.add_argument("--plant", choices=PLANTS, help="put a fault into the compiler first")
    parser.add_argument("--shrink", type=float, default=120, help="seconds for each failure")
    parser.add_argument("--failures", type=int, default=1, help="stop after this many")
    given = parser.parse_args()
    try:
        given.devices = list(dict.fromkeys(map(canonical_device, given.device.split("+"))))
    except BackendError as error:
        parser.error(str(error))
    if "reference" in given.devices:
        parser.error("the reference is what devices are compared with; name another")
    if len(given.devices) > 1 and "c" not in given.devices:
        parser.error(f"plans that span devices include the host; use c+{given.device}")
    if given.sanitize and given.devices != ["c"]:
        parser.error("only --device c has sanitizers")
    if given.sanitize and not runtime_of(given.sanitize):
        parser.error(f"the C compiler has no {SANITIZERS[given.sanitize].runtime}; use GCC")
    return given


def _report(tally):
    print(f"The clean ones had {tally['ops']:,} ops, in {tally['kernels']:,} kernels.")
    print(
        f"Of their results' elements, {tally['equal']:,} were equal to the bit, "
        f"{tally['close']:,} within rounding, and {tally['open']:,} left open by it."
    )
    kinds = "subprogram", "rule", "used fast rule", "pattern", "tiling", "precision", "placement"
    for kind in (*kinds, "memory", "size"):
        names = sorted(name for name in tally if name.startswith(f"{kind} "))
        counts = (f"{name.removeprefix(f'{kind} ')} {tally[name]}" for name in names)
        print(f"Programs for each {kind}: {', '.join(counts) or 'none'}.")


def _run(campaign, given):
    """Yields each failure."""
    began = time.monotonic()
    while (left := given.count - len(campaign.programs)) > 0:
        yield from campaign.advance(left, given.shrink)
        clean, seconds = len(campaign.programs), time.monotonic() - began
        print(f"{clean:,} so far, in {seconds:.0f} s", flush=True)


def main():
    given, failures = _arguments(), 0
    with (
        tempfile.TemporaryDirectory(prefix="zyxc-fuzz-") as folder,
        contextlib.closing(Worker(folder, given.devices, given.sanitize, given.plant)) as worker,
        contextlib.suppress(KeyboardInterrupt),
    ):
        campaign = Campaign(worker, given.seed, given.ops, given.math, given.favor, given.sizes)
        for case, verdict in itertools.islice(_run(campaign, given), given.failures):
            failures += 1
            print(f"\nThis failed: {case}\n{verdict.fault}\n", flush=True)
    print(
        f"On {given.device}, {len(campaign.programs):,} programs ran clean and {failures} failed."
    )
    _report(campaign.tally)
    return int(failures > 0 or len(campaign.programs) < given.count)


if __name__ == "__main__":
    sys.exit(main())
