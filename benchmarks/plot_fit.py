"""Draw the figures that `fit.py --out FILE` wrote.

python benchmarks/plot_fit.py FILE docs/images/fit_speed.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from fit import ratio


def marker(row, peer):
    """An arrow where one side was stopped, so that the ratio is only a bound."""
    return "<" if not row["jaxkern"] else "o" if row[peer] else ">"


rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
names = list(dict.fromkeys(row["set"] for row in rows))
figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), sharex=True, sharey=True, layout="constrained")
for ax, peer in zip(axes, ("LIBSVM", "oneDAL"), strict=True):
    for level, C in enumerate(sorted({row["C"] for row in rows})):
        colour = f"C{level}"
        ax.plot([], [], "o", color=colour, label=f"C = {C:,g}")
        for row in rows:
            if row["C"] == C and ratio(row, peer):
                height = names.index(row["set"]) + 0.2 * (level - 1)
                ax.plot(ratio(row, peer), height, marker(row, peer), color=colour)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlabel=f"Times faster than {peer} (▶: at least)")
    ax.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    ax.grid(axis="x", alpha=0.3)
axes[0].set_yticks(range(len(names)), names)
axes[0].invert_yaxis()
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
figure.savefig(sys.argv[2], dpi=110)
