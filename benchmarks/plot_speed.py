"""Plots what `speed.py --json` wrote. It needs matplotlib.

python benchmarks/plot_speed.py FILE docs/speed.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot
from plot_attention import STYLES


def main(source: str, target: str) -> None:
    results = json.loads(Path(source).read_text())
    calls = {name: times for name, times in results["small"].items() if "," not in name}
    steps = {
        f"{name}, {row['triton'][0] / row['triton'][1]:.0%} Triton": row
        for name, row in results["steps"].items()
    }
    labels = {"flagreg": "flagreg", "native": "Native", "stock": "Without fast-launch"}
    firsts = {"Warmed": "flagreg, warmed", "Native": "Native", "Cold": "flagreg, empty caches"}
    panels = {
        "A small call, in microseconds": {
            label: {name: times[key] * 1e6 for name, times in calls.items()}
            for key, label in labels.items()
        },
        "A step, in milliseconds": {
            labels[key]: {name: row[key]["seconds"] * 1e3 for name, row in steps.items()}
            for key in ("flagreg", "native")
        },
        "The first step, in seconds": {
            label: results["first"][key] for key, label in firsts.items()
        },
    }
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "flagreg", "font.size": 9})
    figure, axes = pyplot.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
    for panel, (title, series) in zip(axes, panels.items(), strict=True):
        for (label, values), style in zip(series.items(), STYLES, strict=False):
            panel.plot(list(values.values()), list(values), linestyle="", label=label, **style)
        panel.set(title=title, xscale="linear" if "first" in title else "log")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter("")
        panel.invert_yaxis()
        panel.grid(color="#e4e4e4", which="both")
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), frameon=False)
    figure.suptitle(f"Times on {results['machine']}")
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
