"""Time and memory against length, on log-log axes."""

import os
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bigbird_jax.bench import scaling
from bigbird_jax.runtime.errors import UserError


def check_path(name: str) -> None:
    """Refuses, before anything is measured, a file that could not be written afterwards."""
    path = Path(name)
    if path.suffix not in (".png", ".pdf", ".svg"):
        raise UserError(f"--plot must name a .png, .pdf or .svg file, not {name!r}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write the plot to {name}. Name a file in a writable folder.")


def draw(points: list[dict[str, Any]], name: str) -> None:
    """A line for each arm, in each of two panels."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = [("milliseconds", scaling.fastest, 1e3), ("megabytes", scaling.memory_of, 1e-6)]
    lengths = sorted({point["length"] for point in points})
    for axes, (unit, read, factor) in zip(figure.subplots(1, 2), panels, strict=True):
        for arm, marker in zip(dict.fromkeys(x["arm"] for x in points), "os^vDx", strict=False):
            curve = scaling.curve(points, arm, read)
            values = [factor * value for value in curve.values()]
            color = "black" if arm == "full" else None
            axes.loglog(list(curve), values, marker=marker, markersize=4, label=arm, color=color)
        axes.set(xlabel="tokens", ylabel=f"{unit} for one call of attention")
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(frameon=False)
    figure.savefig(name, dpi=150)
