"""How a measured training step would scale over a network. Nothing here is a measurement."""

import itertools
import math
from typing import NamedTuple

from bench.report import markdown
from zyxc.graph.host.collectives import ALL_REDUCE, is_collective
from zyxc.ranks.progress import NETWORK_PAUSE

MACHINES = (8, 64)
WORTHWHILE = 0.8  # of linear


class Network(NamedTuple):
    name: str
    bytes_a_second: float
    latency: float

    def seconds(self, nbytes, machines, pause):
        """For a roll call, a reduce-scatter and an all-gather, each by recursive doubling."""
        hops = 3 * math.ceil(math.log2(machines))
        return hops * (self.latency + pause) + 2 * nbytes * (1 - 1 / machines) / self.bytes_a_second


NETWORKS = (
    Network("1 Gb/s, 50 µs", 1e9 / 8, 50e-6),
    Network("10 Gb/s, 20 µs", 1e10 / 8, 20e-6),
    Network("100 Gb/s, 2 µs", 1e11 / 8, 2e-6),
)


class Step(NamedTuple):
    seconds: float
    bucket_bytes: list[int]
    sent_at: list[float]  # for each bucket, as a share of the step

    @classmethod
    def of(cls, plan, seconds):
        places, steps = plan.executable.places, plan.executable.steps
        nbytes = [places[s.buffers[-1]].type.nbytes for s in steps if is_collective(s.action)]
        ends = list(itertools.accumulate(kernel.seconds for kernel in plan.kernels))
        pairs = zip(plan.kernels, ends, strict=True)
        return cls(seconds, nbytes, [end / ends[-1] for k, end in pairs if k.ops == (ALL_REDUCE,)])

    def share_of_linear(self, network, machines):
        """Buckets travel one at a time, and the step stalls from its last send to their arrival."""
        arrived, stall = 0.0, self.sent_at[-1] * self.seconds
        for nbytes, share in zip(self.bucket_bytes, self.sent_at, strict=True):
            start = max(arrived, share * self.seconds)
            # While kernels run, each hop also waits for the next poll; once they stall, none does.
            polled = start + network.seconds(nbytes, machines, NETWORK_PAUSE)
            arrived = min(polled, max(start, stall) + network.seconds(nbytes, machines, 0))
        return self.seconds / (self.seconds + arrived - stall)

    def shortest_worthwhile(self, network, machines):
        """The seconds below which a step, with the same gradients, stops scaling."""
        low, high = 1e-7, 1e4
        while high > 1.001 * low:
            middle = math.sqrt(low * high)
            scales = self._replace(seconds=middle).share_of_linear(network, machines) >= WORTHWHILE
            low, high = (low, middle) if scales else (middle, high)
        return high


def report(steps):
    rows = [["workload", "network"]]
    for machines in MACHINES:
        rows[0] += [f"{machines}: of linear", f"{machines}: stops below"]
    for (name, step), network in itertools.product(steps.items(), NETWORKS):
        rows.append([name, network.name])
        for machines in MACHINES:
            shortest = step.shortest_worthwhile(network, machines)
            rows[-1] += [
                f"{step.share_of_linear(network, machines):.0%}",
                f"{shortest * 1e3:.3g} ms",
            ]
    return (
        "Estimates, for machines that each take a step in the time of one rank above:\n\n"
        f"{markdown(rows, names=2)}\n\n"
        f"stops below: the time of one machine's step under which it is less than {WORTHWHILE:.0%}."
    )
