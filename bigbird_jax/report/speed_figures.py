"""The figures of time and memory. Each shows one kind of machine."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import FixedLocator
from scipy import stats

from bigbird_jax.report.drawing import Look, Plot, beside, plain_log_ticks, plot_panels, row_panels
from bigbird_jax.report.inference import Estimate
from bigbird_jax.report.quality_tables import gigabytes
from bigbird_jax.report.speed import PARTS, Timing, frontier, has_mixed_kernels, loess
from bigbird_jax.report.speed_tables import halves
from bigbird_jax.report.trial import ROUGE_1
from bigbird_jax.report.wording import figures, number

# Inches: between the columns of numbers beside the violins, and for a line under a figure.
COLUMN, STAMP = 0.72, 0.16


def violins(timing: Timing, looks: Mapping[str, Look]) -> Plot:
    """The distribution of seconds for a summary."""
    figure, (axes,) = row_panels(list(timing.seconds), [""], 4.7, 4 * COLUMN + 0.15)
    for column, title in enumerate(("median", "mean", "skew", "kurtosis"), 1):
        beside(axes, column * COLUMN, -1, title, weight="bold")
    for row, (name, seconds_SxP) in enumerate(timing.seconds.items()):
        x, color = timing.shapes[name], looks[name].color
        if x.skew is None:
            axes.plot(seconds_SxP.ravel(), np.full(seconds_SxP.size, row), ".", color=color)
        else:
            _violin(axes, row, seconds_SxP.ravel(), color)
        axes.plot(x.median, row, "|k", markersize=10)
        axes.plot(x.mean, row, "ok", markerfacecolor="white", markersize=3.5, markeredgewidth=0.8)
        cells = figures(x.median), figures(x.mean), number(x.skew, 2), number(x.kurtosis, 2)
        for column, cell in enumerate(cells, 1):
            beside(axes, column * COLUMN, row, cell)
    axes.set_xlabel("seconds for a summary")
    axes.set_xlim(left=0)
    caption = "Seconds for each summary. The bar is the median, and the dot the mean."
    return _stamped(timing, Plot("seconds", caption, figure))


def against_length(timing: Timing, looks: Mapping[str, Look]) -> Plot | None:
    """Seconds against the whole article's length, on plain and on logarithmic axes."""
    models = [arm for arm in timing.arms if arm.mean("article_tokens") is not None] or timing.arms
    has_words = all(arm.scores("article_words") is not None for arm in models)
    unit = "words" if has_words else "tokens"
    lengths = {x.name: n for x in models if (n := x.scores(f"article_{unit}")) is not None}
    if not lengths:
        return None
    figure, panels = plot_panels({name: looks[name] for name in lengths}, ["plain", "logarithmic"])
    plain, logarithmic = panels
    logarithmic.set(xscale="log", yscale="log")
    for name, lengths_SxP in lengths.items():
        look, seconds_P = looks[name], timing.seconds[name].mean(0)
        x_P = lengths_SxP[0].clip(1)
        curves = loess(x_P, seconds_P), loess(np.log(x_P), np.log(seconds_P))
        for axes, curve in zip(panels, curves, strict=True):
            dots = {"ms": 4} if curve is None else {"ms": 2.2, "alpha": 0.35, "mew": 0}
            axes.plot(x_P, seconds_P, color=look.color, marker=look.marker, linestyle="", **dots)
            if curve is not None:
                line = curve if axes is plain else np.exp(curve)
                axes.plot(*line.T, color=look.color, linestyle=look.linestyle, zorder=3)
    for axes in panels:
        axes.set_xlabel(f"{unit} in the article")
    plain.set_ylabel("seconds for a summary")
    plain.set_ylim(0, 1.05 * max(timing.seconds[name].mean(0).max() for name in lengths))
    plain.locator_params(axis="x", nbins=4)
    plain.xaxis.set_major_formatter("{x:,g}")
    plain_log_ticks(logarithmic.xaxis)
    plain_log_ticks(logarithmic.yaxis)
    caption = "Seconds against the article's length, with LOESS curves from six papers up."
    papers = [x for arm in models for x in arm.first.papers if x.get("input_tokens")]
    if cut := sum(x.get("article_tokens", 0) > x["input_tokens"] for x in papers):
        caption += f" {cut / len(papers):.0%} of inputs were cut short, which flattens the curves."
    return _stamped(timing, Plot("time_against_length", caption, figure))


def growth(timing: Timing, looks: Mapping[str, Look]) -> Plot | None:
    """The trial of lengths."""
    if not timing.growth:
        return None
    figure, panels = plot_panels({name: looks[name] for name in timing.growth}, list(PARTS), 7.6)
    for axes, part in zip(panels, PARTS, strict=True):
        axes.set(xscale="log", yscale="log", xlabel="input tokens")
        fits = {name: parts[part] for name, parts in timing.growth.items()}
        for name, fit in fits.items():
            axes.plot(fit.lengths, fit.seconds, **vars(looks[name]), markersize=3.5, linewidth=1.1)
        widest = max(fits.values(), key=lambda fit: fit.lengths[-1] / fit.lengths[0])
        if part == "encoding":
            ends = np.array(widest.lengths)[[0, -1]]
            start = 0.7 * min(ends[0] * x.seconds[0] / x.lengths[0] for x in fits.values())
            axes.plot(ends, start * ends / ends[0], color="#aaaaaa", linewidth=0.8)
            middle = np.sqrt(ends.prod())
            axes.text(middle, start * middle / ends[0], " slope 1", color="#777777", va="top")
        plain_log_ticks(axes.xaxis)
        plain_log_ticks(axes.yaxis)
        axes.xaxis.set_major_locator(FixedLocator(widest.lengths, nbins=4))
    panels[0].set_ylabel("seconds")
    caption = "The same papers cut to several lengths, with the summary's length fixed."
    return _stamped(timing, Plot("growth", caption, figure))


def costs(timing: Timing) -> Plot:
    """Encoding and decoding apart, and memory."""
    memories = {"peak_memory_bytes": "peak memory of the run"}
    if any(gigabytes(arm, "peak_device_memory_bytes") for arm in timing.arms):
        memories["peak_device_memory_bytes"] = "peak memory on the device"
    figure, (axes, *others) = row_panels(list(timing.seconds), ["", *memories.values()])
    rows, colors = range(len(timing.arms)), {"encoding": "#3b528b", "decoding": "#a6bddb"}
    encoding, decoding = np.array([halves(arm) or (0, 0) for arm in timing.arms]).T
    axes.barh(rows, encoding, 0.6, color=colors["encoding"])
    axes.barh(rows, decoding, 0.6, encoding, color=colors["decoding"])
    unsplit = [0 if halves(arm) else timing.shapes[arm.name].mean for arm in timing.arms]
    axes.barh(rows, unsplit, 0.6, color="#999999")
    handles = [Patch(color=color, label=part) for part, color in colors.items()]
    axes.legend(handles=handles, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), borderpad=0)
    longest = max(x.mean for x in timing.shapes.values())
    axes.set(xlabel="mean seconds for a summary", xlim=(0, 1.05 * longest))
    for axes, key in zip(others, memories, strict=True):
        axes.barh(rows, [gigabytes(arm, key) or 0 for arm in timing.arms], 0.6, color="#999999")
        axes.set_xlabel("GB")
    caption = "A summary's time, as encoding and decoding, and the memory of the whole run."
    return _stamped(timing, Plot("time_and_memory", caption, figure))


def score_against_time(
    timing: Timing, scores: Mapping[str, Estimate], looks: Mapping[str, Look]
) -> Plot:
    """The main table's ROUGE-1 against seconds, with the frontier if the times are real."""
    points = {name: (x.median, scores[name].value) for name, x in timing.shapes.items()}
    figure, (axes,) = plot_panels({name: looks[name] for name in points}, [""], 6.2, lines=False)
    for name, point in points.items():
        axes.plot(*point, color=looks[name].color, marker=looks[name].marker, markersize=6.5)
    caption = "ROUGE-1 against time."
    if not timing.flaw:
        real = [arm.name for arm in timing.arms if not arm.is_upper_bound] or list(points)
        best = frontier({name: points[name] for name in real})
        steps = np.array([points[name] for name in best]).T
        axes.step(*steps, where="post", color="#999999", linewidth=1, zorder=1)
        axes.plot(*steps, "o", color="#555555", markerfacecolor="none", markersize=13, mew=0.8)
        caption += (
            f" The frontier is ringed ({', '.join(best)}): no other arm shown is both faster and "
            "better. It is drawn from means and medians, and is no test."
        )
    axes.set(xlabel="median seconds for a summary", ylabel=ROUGE_1.title)
    axes.margins(0.06, 0.1)
    return _stamped(timing, Plot("rouge_against_time", caption, figure))


def _violin(axes: Axes, row: int, seconds: np.ndarray, color: str) -> None:
    """Drawn here, since the keyword for a horizontal violin differs between Matplotlibs."""
    x = np.linspace(seconds.min(), seconds.max(), 100)
    density = stats.gaussian_kde(seconds)(x)
    half = 0.44 * density / density.max()
    axes.fill_between(x, row - half, row + half, color=color, alpha=0.6, linewidth=0.6)


def _stamped(timing: Timing, plot: Plot) -> Plot:
    """A figure travels without its page, so it carries its own hardware and warnings."""
    words = f"On {timing.hardware}."
    if timing.flaw:
        words = f"These times say nothing of speed: {timing.flaw}."
    elif has_mixed_kernels(timing.arms):
        words += " Some arms ran fused kernels, and others did not."
    figure = plot.figure
    # A strip is added below, so that the words cover nothing.
    across, down = figure.get_size_inches()
    taller = down + STAMP
    for axes in figure.axes:
        left, bottom, width, height = axes.get_position().bounds
        axes.set_position((left, (bottom * down + STAMP) / taller, width, height * down / taller))
    figure.set_size_inches(across, taller)
    figure.text(0.995, 0.06 / taller, words, ha="right", size=7.5, color="#666666")
    return plot
