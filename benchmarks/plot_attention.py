"""Plots what `attention.py --json` wrote. It needs matplotlib.

python benchmarks/plot_attention.py FILE docs/attention.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

STYLES = (
    {"color": "#0b62a4", "marker": "o"},
    {"color": "#d1600f", "marker": "s"},
    {"color": "#777777", "marker": "^"},
)
NAMES = {"gluon": "Gluon", "cudnn": "cuDNN", "aiter": "AITER", "flash": "PyTorch's FlashAttention"}


def main(source: str, target: str) -> None:
    results = json.loads(Path(source).read_text())
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "flagreg", "font.size": 9})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 4.6), sharex=True, layout="constrained")
    for panel, causal in zip(panels, (True, False), strict=True):
        rows = [row for row in results["rows"] if row["causal"] == causal]
        rows.sort(key=lambda row: (-row["key_heads"], row["length"]))
        for name, style in zip(results["backends"], STYLES, strict=False):
            speeds = [row[name].get("tflops") for row in rows]
            panel.plot(speeds, range(len(rows)), linestyle="", label=NAMES[name], **style)
        labels = ["{batch} x {length}, {heads}/{key_heads}".format(**row) for row in rows]
        panel.set_yticks(range(len(rows)), labels)
        panel.set(title="Causal" if causal else "Not causal", xlabel="TFLOPS")
        panel.invert_yaxis()
        panel.grid(color="#e4e4e4")
    panels[0].set(ylabel="B x S, Hq/Hkv", xlim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"Attention forward, fp16, D128, on {results['machine']}")
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
