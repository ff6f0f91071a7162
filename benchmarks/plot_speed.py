"""Plots what `launch.py --json` and `tune.py` wrote. It needs matplotlib.

python benchmarks/plot_speed.py LAUNCH.json FOLDER/tune.json docs/speed.svg
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import pyplot

COLOURS = ("#777777", "#d1600f", "#0b62a4")
MODELS = {"forward": "Llama forward", "training": "Llama training", "resnet": "ResNet-50"}


def bars(panel: Any, rows: dict[str, dict[str, float]], digits: int) -> None:
    for number, label in enumerate(next(iter(rows.values()))):
        places = [place + 0.27 * (number - 1) for place in range(len(rows))]
        values = [row[label] for row in rows.values()]
        drawn = panel.barh(places, values, 0.25, label=label, color=COLOURS[number])
        panel.bar_label(drawn, fmt=f"%.{digits}f", padding=2, fontsize=8)
    panel.set_yticks(range(len(rows)), rows)
    panel.invert_yaxis()
    panel.margins(x=0.12)
    panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=3, frameon=False)


def main(launch: str, tune: str, target: str) -> None:
    calls, models = (json.loads(Path(path).read_text()) for path in (launch, tune))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "flagreg", "font.size": 9})
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
    small = {op: times for op, times in calls["seconds"]["sm90"].items() if "Llama" not in op}
    bars(left, {op: {k: v * 1e6 for k, v in times.items()} for op, times in small.items()}, 0)
    left.set(title="One small call, under sm90", xlabel="microseconds")
    ratios = {
        MODELS[name]: {label: row[label] / row["native"] for label in ("native", "sm90", "tuned")}
        for name, row in models["rows"].items()
    }
    bars(right, ratios, 2)
    right.set(title="One step, with fast-launch", xlabel="time over native's")
    figure.suptitle(calls["machine"])
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
