"""What the figures share: a look for each arm, a layout, and the way to a file.

Figures are laid out in inches from the measured width of their labels. Matplotlib's own layout
engines draw everything twice, and a grid waits for its report.
"""

import contextlib
import dataclasses
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import matplotlib.style
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis, YAxis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

FONT_SIZE = 9
STYLE: dict[str, Any] = {
    "font.size": FONT_SIZE,
    "axes.titlesize": FONT_SIZE + 0.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    # Without it, each title's place is worked out from every tick.
    "axes.titley": 1.0,
    "grid.color": "#e4e4e4",
    "xtick.color": "#444444",
    "ytick.color": "#444444",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 5,
    # An arm's name is text, even with two dollar signs in it.
    "text.parse_math": False,
    # Publishers refuse the default Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.hashsalt": "bigbird-jax",
    "savefig.dpi": 200,
}
# No dates, so that the same runs give the same files.
METADATA: dict[str, dict[str, Any]] = {
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
    "png": {},
}
# Inches.
GAP, TOP, BOTTOM, ROW = 0.3, 0.32, 0.52, 0.25


@dataclasses.dataclass(frozen=True)
class Look:
    """How an arm is drawn, in every figure."""

    color: str
    marker: str
    linestyle: Literal["-", "--", "-.", ":"]


# The hue tells the graph, and the marker and dashes tell the mixer (Okabe and Ito's colours).
LOOKS = {
    "full": Look("#222222", "o", "-"),
    "bigbird": Look("#0072b2", "o", "-"),
    "bayes": Look("#d55e00", "o", "-"),
    "aft": Look("#808080", "s", "--"),
    "aft_sparse": Look("#56b4e9", "s", "--"),
    "aft_bayes": Look("#e69f00", "s", "--"),
    "lead": Look("#8c6d46", "X", "-."),
}
OTHER_COLORS = ("#009e73", "#cc79a7", "#6a3d9a", "#999933", "#882255", "#44aa99", "#332288")


@dataclasses.dataclass(frozen=True)
class Plot:
    """A figure, the stem of its files, and what it shows."""

    name: str
    caption: str
    figure: Figure


def looks_for(names: Iterable[str]) -> dict[str, Look]:
    """The built-in arms keep their looks from study to study. Others take the next one free."""
    free = zip(itertools.cycle(OTHER_COLORS), itertools.cycle("D^vP<>"))
    return {name: LOOKS.get(name) or Look(*next(free), ":") for name in dict.fromkeys(names)}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Figures are made and saved inside this, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def render(figure: Figure, kind: str) -> bytes:
    """The figure as a pdf, svg or png file."""
    file = io.BytesIO()
    figure.savefig(file, format=kind, metadata=METADATA[kind])
    return file.getvalue()


def inches(texts: Iterable[str]) -> float:
    """The width of the widest."""
    font, measure = FontProperties(size=FONT_SIZE), text_to_path.get_text_width_height_descent
    return max((measure(text, font, ismath=False)[0] for text in texts), default=0) / 72


def row_panels(
    names: Sequence[str], titles: Sequence[str], width: float = 7.4, right: float = 0.2
) -> tuple[Figure, list[Axes]]:
    """Panels side by side that share a row for each name, row 0 at the top."""
    height = ROW * max(len(names), 2)
    figure, panels = _panels(len(titles), (width, height), (inches(names) + 0.25, right), GAP)
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, ylim=(len(names) - 0.5, -0.5), yticks=[])
        axes.spines["left"].set_visible(False)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(max(4, 8 // len(titles)), steps=[1, 2, 5]))
        axes.grid(axis="x")
        for row in range(0, len(names), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="#f5f5f5", linewidth=0, zorder=0)
    for row, name in enumerate(names):
        beside(panels[0], -0.08, row, name)
    return figure, panels


def beside(axes: Axes, offset: float, row: float, text: str, **style: Any) -> None:
    """Text that ends so many inches to the left of a panel of rows, or to its right."""
    anchor = (0 if offset < 0 else 1, row)
    axes.annotate(
        text,
        anchor,
        (72 * offset, 0),
        xycoords=("axes fraction", "data"),
        textcoords="offset points",
        annotation_clip=False,
        ha="right",
        va="center",
        **style,
    )


def plot_panels(
    looks: Mapping[str, Look], titles: Sequence[str], width: float = 7.0, lines: bool = True
) -> tuple[Figure, list[Axes]]:
    """Panels side by side, with a legend of the arms to their right."""
    legend, height = inches(looks) + 0.85, max(2.9, 0.2 * len(looks))
    figure, panels = _panels(len(titles), (width, height), (0.8, legend), 2.4 * GAP)
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title)
        axes.grid()
    handles = [
        Line2D([], [], color=x.color, marker=x.marker, linestyle=x.linestyle if lines else "")
        for x in looks.values()
    ]
    key = panels[-1].legend(
        handles, ["arm"] * len(looks), loc="center left", bbox_to_anchor=(1.02, 0.5), handlelength=3
    )
    # Set afterwards, since a legend drops a label that begins with an underscore.
    for text, name in zip(key.get_texts(), looks, strict=True):
        text.set_text(name)
    return figure, panels


def plain_log_ticks(axis: Axis) -> None:
    """A few round numbers, written out, on a logarithmic axis that already has its data."""
    low, high = axis.get_view_interval()
    locator: ticker.Locator = ticker.MaxNLocator(4)
    if high > 4 * low:
        subs: Sequence[int] = (1, 2, 5) if high < 200 * low else (1,)
        if isinstance(axis, YAxis) and high < 10 * low:
            subs = (1, 2, 3, 5, 7)
        locator = ticker.LogLocator(subs=subs)
    axis.set_major_locator(locator)
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))


def _panels(
    count: int, size: tuple[float, float], margins: tuple[float, float], gap: float
) -> tuple[Figure, list[Axes]]:
    (width, height), (left, right) = size, margins
    across, down = left + width + right, BOTTOM + height + TOP
    figure, each = Figure((across, down)), (width - gap * (count - 1)) / count
    starts = (left + (each + gap) * i for i in range(count))
    return figure, [
        figure.add_axes((x / across, BOTTOM / down, each / across, height / down)) for x in starts
    ]
