"""Results as a Markdown table, which reads well on a terminal too."""

import statistics

from bench.contenders import LOW_PRECISION, PEERS

_HEADINGS = ["workload", "contender", "ms", "speed", "of peak", "cold s", "peak MiB"]
LEGEND = (
    "speed: the fastest peer's time over this one's. "
    "cold: import, load, compile or tune, and the first step."
)


def markdown(rows, names):
    """The first row has the headings. All but the first `names` columns are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (width - 1) + "-:"[at >= names] for at, width in enumerate(widths)]
    lines = []
    for row in (rows[0], rule, *rows[1:]):
        cells = (f"{cell:{'<>'[at >= names]}{widths[at]}}" for at, cell in enumerate(row))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def table(outcomes, peak_flops):
    rows = [_HEADINGS, *(row for outcome in outcomes for row in _rows(outcome, peak_flops))]
    plans = [timing.plan_bytes for outcome in outcomes for timing in outcome.timings.values()]
    if any(plans):
        cells = ["plan MiB", *(f"{size / 2**20:.1f}" if size else "" for size in plans)]
        rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    lines = [markdown(rows, names=2)]
    for outcome in outcomes:
        for word, reasons in (("skipped", outcome.skipped), ("FAILED", outcome.failures)):
            lines += (f"{word} {outcome.workload}, {name}: {why}" for name, why in reasons.items())
    return "\n".join(lines)


def low_precision(outcomes):
    """A line for each variant in low precision."""
    return [
        f"{outcome.workload}: {name} is "
        f"{outcome.timings['zyxc'].seconds / timing.seconds:.2f}x as fast as zyxc in F32"
        for outcome in outcomes
        for name, timing in outcome.timings.items()
        if name in LOW_PRECISION and "zyxc" in outcome.timings
    ]


def summary(outcomes):
    speeds = [speed for outcome in outcomes if (speed := _speed(outcome, "zyxc"))]
    if not speeds:
        return "zyxc was compared with no peer, so its results are unchecked."
    mean = statistics.geometric_mean(speeds)
    return (
        f"zyxc against the fastest peer on {len(speeds)} of {len(outcomes)} workloads: "
        f"geometric mean {mean:.2f}x, least {min(speeds):.2f}x"
    )


def _speed(outcome, contender):
    peers = [timing.seconds for name, timing in outcome.timings.items() if name in PEERS]
    if not peers or contender not in outcome.timings:
        return None
    return min(peers) / outcome.timings[contender].seconds


def _rows(outcome, peak_flops):
    for name, timing in outcome.timings.items():
        speed = _speed(outcome, name)
        yield [
            outcome.workload,
            name,
            f"{timing.seconds * 1e3:.4g}",
            f"{speed:.2f}x" if speed else "",
            f"{outcome.flops / timing.seconds / peak_flops:.0%}" if outcome.flops else "",
            f"{timing.cold_seconds:.1f}",
            f"{timing.peak_bytes / 2**20:.0f}",
        ]
