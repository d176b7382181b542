"""Draw races that were saved with --json: python -m bench.chart CHART.svg RACE.json..."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from bench.contenders import PEERS

_COLOURS = {
    "zyxc": "#0b6bcb",
    "torch": "#f0a35e",
    "torch.compile": "#d9622b",
    "torch.nn.LSTM": "#8c3d1a",
    "jax": "#8d6bb8",
    "onnxruntime": "#5b9a6b",
    "openvino": "#4aa3a8",
    "tinygrad": "#9a9a9a",
}
_BAR = 0.14


def draw(axes, race):
    labelled = set()
    for group, outcome in enumerate(race["outcomes"]):
        times = {n: t["seconds"] for n, t in outcome["timings"].items() if n in _COLOURS}
        fastest_peer = min(seconds for name, seconds in times.items() if name in PEERS)
        for at, (name, seconds) in enumerate(times.items()):
            place, speed = group + (at - (len(times) - 1) / 2) * _BAR, fastest_peer / seconds
            label = None if name in labelled else name
            bar = axes.bar(place, speed, _BAR, color=_COLOURS[name], label=label)
            labelled.add(name)
            if name == "zyxc":
                axes.bar_label(bar, fmt="%.2f×", fontsize=9)
    axes.axhline(1, color="black", linewidth=0.6)
    names = [outcome["workload"] for outcome in race["outcomes"]]
    axes.set_xticks(range(len(names)), names)
    axes.set_title(f"{race['outcomes'][0]['scale']} sizes")
    axes.legend(frameon=False, ncols=2, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)


def main(chart, *files):
    races = [json.loads(Path(file).read_text()) for file in files]
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    widths = [len(race["outcomes"]) for race in races]
    (row,) = figure.subplots(1, len(races), sharey=True, squeeze=False, width_ratios=widths)
    for axes, race in zip(row, races, strict=True):
        draw(axes, race)
    row[0].set_ylabel("speed, with the fastest peer as 1")
    figure.savefig(chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
