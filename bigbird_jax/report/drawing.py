"""What the figures share: a look for each arm, panels, and the way to a file.

A figure's size is that of its panels. Labels and legends lie outside, and the file grows to hold
them, so that no name is ever cut off or squeezes a panel.
"""

import collections
import contextlib
import io
import itertools
import textwrap
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

STYLE = Path(__file__).with_name("templates") / "report.mplstyle"
# No dates, so that the same runs give the same files.
METADATA: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
# Okabe and Ito's colours. The counts share no factor, so 56 arms look different.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#6a3d9a")
MARKERS, DASHES, COLOR = "os^DvPX", ("-", "--", ":"), COLORS[0]
# For each arm's label, its keywords for `plot`.
Looks = Mapping[str, dict[str, Any]]
Panels = tuple[Figure, list[Axes]]


def new_looks() -> Looks:
    """Each label takes the next look when it is first asked for, and keeps it in every figure."""
    free = zip(*map(itertools.cycle, (COLORS, MARKERS, DASHES)), strict=True)
    looks = ({"color": c, "marker": m, "linestyle": dashes} for c, m, dashes in free)
    return collections.defaultdict(lambda: next(looks))


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Figures are made and saved inside this, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def panels(titles: Sequence[str], width: float, height: float = 2.6, **grid: Any) -> Panels:
    """Panels side by side, each so many inches wide."""
    figure = Figure((width * len(titles), height))
    row = list(figure.subplots(1, len(titles), squeeze=False, gridspec_kw=grid)[0])
    for axes, title in zip(row, titles, strict=True):
        axes.set_title(textwrap.fill(title, int(11 * width)))
    return figure, row


def row_panels(names: Sequence[str], titles: Sequence[str]) -> Panels:
    """Panels that share a row for each name, row 0 at the top."""
    width, height = 1.7 if len(titles) > 1 else 4, 0.25 * max(len(names), 2)
    figure, row = panels(titles, width, height, wspace=0.18)
    for axes in row:
        axes.set(ylim=(len(names) - 0.5, -0.5), yticks=[])
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5]))
        axes.spines["left"].set_visible(False)
        for place in range(0, len(names), 2):
            axes.axhspan(place - 0.5, place + 0.5, color="#f5f5f5", linewidth=0, zorder=0)
    row[0].set_yticks(range(len(names)), names)
    row[0].tick_params(axis="y", length=0, gridOn=False)
    return figure, row


def legend(figure: Figure, arms: Iterable[object], looks: Looks, **style: Any) -> Figure:
    """The figure with a legend below its panels, in as many columns as fit."""
    labels, (width, height) = list(dict.fromkeys(map(str, arms))), figure.get_size_inches()
    key = figure.legend(
        [Line2D([], [], **looks[label] | style) for label in labels],
        ["arm"] * len(labels),
        loc="upper left",
        bbox_to_anchor=(-0.5 / width, -0.45 / height),
        ncols=max(
            1 if len(labels) < 8 else 2, int((width + 0.5) / (0.42 + 0.062 * max(map(len, labels))))
        ),
    )
    # Set afterwards, since a legend drops a label that begins with an underscore.
    for text, label in zip(key.get_texts(), labels, strict=True):
        text.set_text(label)
    return figure


def log_axes(axes: Axes) -> None:
    """Makes both axes logarithmic, with a few round numbers written out. The data come first."""
    axes.set(xscale="log", yscale="log")
    axes.minorticks_off()
    for axis, (low, high) in ((axes.xaxis, axes.get_xlim()), (axes.yaxis, axes.get_ylim())):
        locator = ticker.LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,))
        axis.set_major_locator(locator if high > 4 * low else ticker.MaxNLocator(4))
        axis.set_major_formatter("{x:,g}")


def render(figure: Figure, kinds: Collection[str], stamp: str) -> tuple[dict[str, bytes], float]:
    """The figure, with the stamp above it, as a file of each kind; and its inches across."""
    width, height = figure.get_size_inches()
    if stamp:
        top = 1 + (0.4 if figure.axes[0].get_title() else 0.08) / height
        words = textwrap.fill(stamp, int(17 * width))
        figure.text(0, top, words, va="bottom", size=7.5, color="#666666")
    for axes in figure.axes:
        _thin_ticks(axes)
    box, files = figure.get_tightbbox().padded(0.08), {}
    for kind in kinds:
        figure.savefig(file := io.BytesIO(), format=kind, metadata=METADATA[kind], bbox_inches=box)
        files[kind] = file.getvalue()
    return files, box.width


def _thin_ticks(axes: Axes) -> None:
    """Drops each horizontal tick whose label would touch one that is nearer to 0."""
    low, high = axes.get_xlim()
    kept: dict[float, Any] = {}
    for label in sorted(axes.get_xticklabels(), key=lambda x: abs(x.get_position()[0])):
        place, box = label.get_position()[0], label.get_window_extent().padded(2)
        if low <= place <= high and not box.count_overlaps(list(kept.values())):
            kept[place] = box
    axes.set_xticks(sorted(kept))
