"""The report as plain text."""

from collections.abc import Iterator

from zyxc.plan.plan import provenance
from zyxc.report.findings import Findings, Group, difference
from zyxc.report.units import decimal, duration, size

_KERNELS_SHOWN = 8
_LINES_SHOWN = 12
_OF_EACH = 3


def text(findings: Findings) -> str:
    parts = [findings.title, findings.plan.explain()]
    if findings.kernels:
        parts += ["\n".join(_costliest(findings)), "\n".join(_source(findings))]
    # Source may hold control characters, which a terminal would obey.
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in "\n\n".join(parts)
    )


def _costliest(findings: Findings) -> Iterator[str]:
    ceilings = findings.ceilings
    reads = (f"{decimal(rate, 'B/s')} in {size(at)}" for at, rate in ceilings.bandwidths.items())
    yield f"Roof: {decimal(ceilings.flop_rate, 'FLOP/s')}; reads {', '.join(reads)}"
    if findings.exceeds_roof:
        yield (
            "A time above the roof is modelled, comes from products narrower than F32, or dates "
            "from when the machine was less busy."
        )
    yield "\nWhere the time goes:"
    for group in findings.by_code[:_KERNELS_SHOWN]:
        if group.seconds:
            yield from _kernel(findings, group)


def _kernel(findings: Findings, group: Group) -> Iterator[str]:
    kernel, count = group.kernels[0], len(group.kernels)
    others = f" and {count - 1} like it" if count > 1 else ""
    share = findings.share(group.seconds)
    yield f"  {share:6.1%}  #{kernel.number} {kernel.planned.name}{others}"
    details = [
        f"{duration(kernel.seconds)} {kernel.basis}, "
        f"{decimal(kernel.work.flop / kernel.seconds, 'FLOP/s')}, "
        f"{decimal(kernel.work.nbytes / kernel.seconds, 'B/s')}: "
        f"{kernel.share_of_roof:.0%} of the roof for {kernel.bound}"
    ]
    for line in kernel.lines[:_OF_EACH]:
        details.append(f"{'gradient of' if line.is_gradient else 'from'} {line.place}: {line.text}")
    if len(kernel.lines) > _OF_EACH:
        details.append(f"and {len(kernel.lines) - _OF_EACH} more lines")
    for rival in kernel.work.rivals[:_OF_EACH]:
        how = provenance(rival.measured)
        time = "" if rival.seconds is None else f"{duration(rival.seconds)} {how}"
        details.append(f"lost: {rival.name}, {'; '.join(filter(None, [time, difference(rival)]))}")
    yield from (f"{'':10}{detail}" for detail in details)


def _source(findings: Findings) -> Iterator[str]:
    if not findings.has_lines:
        yield "No source lines were noted for this tape."
        return
    yield "Time for each line, then for its gradient (a fused kernel counts for all its lines):"
    for line, *groups in findings.by_line[:_LINES_SHOWN]:
        times = (f"{duration(group.seconds) if group.kernels else '-':>9}" for group in groups)
        yield f"  {' '.join(times)}  {line.place}: {line.text}"
