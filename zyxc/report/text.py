"""The report as plain text."""

from collections.abc import Iterator

from zyxc.plan.plan import timing_source
from zyxc.report.plan_report import KernelGroup, PlanReport, caveats
from zyxc.report.units import decimal, duration, size

_KERNELS_SHOWN = 8
_LINES_SHOWN = 12
_DETAILS_SHOWN = 3


def text(report: PlanReport) -> str:
    parts = [report.title, report.plan.explain(report.program)]
    if report.kernels:
        parts += ["\n".join(_costliest(report)), "\n".join(_source(report))]
    # Source may hold control characters, which a terminal would obey.
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in "\n\n".join(parts)
    )


def _costliest(report: PlanReport) -> Iterator[str]:
    ceilings = report.ceilings
    reads = (f"{decimal(rate, 'B/s')} in {size(at)}" for at, rate in ceilings.bandwidths.items())
    yield f"Roof: {decimal(ceilings.flop_rate, 'FLOP/s')}; reads {', '.join(reads)}"
    if report.exceeds_roof:
        yield (
            "A time above the roof is modelled, comes from products narrower than F32, or dates "
            "from when the machine was less busy."
        )
    yield "\nWhere the time goes:"
    for group in report.by_code[:_KERNELS_SHOWN]:
        if group.seconds:
            yield from _kernel(report, group)


def _kernel(report: PlanReport, group: KernelGroup) -> Iterator[str]:
    kernel, count = group.kernels[0], len(group.kernels)
    others = f" and {count - 1} like it" if count > 1 else ""
    share = report.share(group.seconds)
    yield f"  {share:6.1%}  #{kernel.number} {kernel.info.description}{others}"
    details = [
        f"{duration(kernel.seconds)} {kernel.timing_source}, "
        f"{decimal(kernel.info.flop / kernel.seconds, 'FLOP/s')}, "
        f"{decimal(kernel.info.nbytes / kernel.seconds, 'B/s')}: "
        f"{kernel.share_of_roof:.0%} of the roof for {kernel.bound}"
    ]
    for line in kernel.lines[:_DETAILS_SHOWN]:
        details.append(f"{'gradient of' if line.is_gradient else 'from'} {line.place}: {line.text}")
    if len(kernel.lines) > _DETAILS_SHOWN:
        details.append(f"and {len(kernel.lines) - _DETAILS_SHOWN} more lines")
    for other in kernel.info.unused[:_DETAILS_SHOWN]:
        how = timing_source(other.measured)
        time = "" if other.seconds is None else f"{duration(other.seconds)} {how}"
        details.append(f"lost: {other.name}, {'; '.join(filter(None, [time, caveats(other)]))}")
    yield from (f"{'':10}{detail}" for detail in details)


def _source(report: PlanReport) -> Iterator[str]:
    if not report.program.origins:
        yield "No source lines were noted for this tape."
        return
    yield "Time for each line, then for its gradient (a fused kernel counts for all its lines):"
    for line, *groups in report.by_line[:_LINES_SHOWN]:
        times = (f"{duration(group.seconds) if group.kernels else '-':>9}" for group in groups)
        yield f"  {' '.join(times)}  {line.place}: {line.text}"
