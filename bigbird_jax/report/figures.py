"""The figures of scores and of training. The template has their names and captions."""

import contextlib
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bigbird_jax.report.drawing import COLOR, Looks, legend, panels, row_panels
from bigbird_jax.report.events import CURVES
from bigbird_jax.report.inference import Effect, Estimate
from bigbird_jax.report.runs import DEFAULTS, Run
from bigbird_jax.report.sample import Metric

# A longer training curve is drawn as this many means of neighbouring steps.
CURVE_POINTS = 40


def intervals(rows: Mapping[Metric, Mapping[Any, Estimate]]) -> Figure | None:
    """A panel for each metric, with a mark and an interval for each mean or difference."""
    if not (rows := {metric: each for metric, each in rows.items() if each}):
        return None
    names = list(dict.fromkeys(name for each in rows.values() for name in each))
    figure, row = row_panels(list(map(str, names)), [metric.label for metric in rows])
    for axes, (metric, each) in zip(row, rows.items(), strict=True):
        axes.set_xlabel(f"{'higher' if metric.better > 0 else 'lower'} is better")
        _forest(axes, [names.index(name) for name in each], list(each.values()))
    return figure


def bars(rows: Sequence[Mapping[str, Any]], *headings: str) -> Figure:
    """A panel for each of a table's columns that has a number in it."""
    filled = [heading for heading in headings if any(x[heading] is not None for x in rows)]
    figure, row = row_panels([x["arm"] for x in rows], filled)
    for axes, heading in zip(row, filled, strict=True):
        axes.barh(range(len(rows)), [x[heading] or 0 for x in rows], 0.6, color=COLOR)
        axes.set_xlim(left=0)
    return figure


def learning_curves(labels: Mapping[Run, str], looks: Looks) -> Figure | None:
    """A line for each run, finished or not."""
    if not (names := [name for name in CURVES if any(run.log.curves[name] for run in labels)]):
        return None
    figure, row = panels(names, 3.6)
    for axes, name in zip(row, names, strict=True):
        axes.set(xlabel="step", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5], integer=True, min_n_ticks=1))
        for run, label in labels.items():
            if points := sorted(run.log.curves[name].items()):
                pieces = np.array_split(np.array(points), min(len(points), CURVE_POINTS))
                line = np.array([piece.mean(0) for piece in pieces])
                axes.plot(*line.T, **looks[label], markersize=3.5 if len(points) <= 12 else 0)
    return legend(figure, [x for run, x in labels.items() if any(run.log.curves.values())], looks)


def block_graphs(labels: Mapping[Run, str]) -> Figure | None:
    """The picture that each sparse arm logged, from its first seed that has one."""
    images: dict[str, np.ndarray] = {}
    for run, label in labels.items():
        is_sparse = run.settings["attention.graph"] != DEFAULTS["attention.graph"]
        if is_sparse and run.log.block_graph and label not in images:
            with contextlib.suppress(OSError):
                image = PIL.Image.open(io.BytesIO(run.log.block_graph), formats=["PNG"])
                images[label] = np.asarray(image.convert("RGB"))
    if not images:
        return None
    aspect = max(4.5, *(x.shape[1] / x.shape[0] for x in images.values()))
    figure = Figure((7, 7 / aspect * len(images)))
    for place, (label, pixels) in enumerate(images.items(), 1):
        axes = figure.add_axes((0, 1 - place / len(images), 1, 0.95 / len(images)), anchor="W")
        axes.imshow(pixels, interpolation="none")
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
    return figure


def _forest(axes: Axes, rows: Sequence[int], estimates: Sequence[Estimate]) -> None:
    """Thick bars are over papers. Thin ones add the seeds, and may run past the panel's edge."""
    values = np.array([x.value for x in estimates])
    thick = np.array([x.paper_margin if isinstance(x, Effect) else x.margin for x in estimates])
    thin = np.nan_to_num([x.margin for x in estimates], posinf=0)
    if isinstance(estimates[0], Effect):
        axes.axvline(0, color="#444444", linewidth=0.9)
        # One far-off arm would shrink the others' intervals to less than their marks.
        if np.abs(values).max() > 50 * thick.min() > 0:
            linear = 10.0 ** math.ceil(math.log10(2 * thick.min()))
            axes.set_xscale("symlog", linthresh=linear, linscale=2)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.set_title(f"{axes.get_title()}\n(log past {linear:g})")
    thick = np.nan_to_num(thick, posinf=0)
    axes.hlines(rows, values - thick, values + thick, COLOR, linewidth=3)
    faces = ["white" if isinstance(x, Effect) and not x.is_found else COLOR for x in estimates]
    axes.scatter(values, rows, 26, faces, edgecolors=COLOR, zorder=3)
    axes.margins(x=0.15)
    axes.set_xlim(axes.get_xlim())
    axes.hlines(rows, values - thin, values + thin, COLOR, linewidth=1)
