"""The figures of scores, their comparisons, redundancy, learning and the block graphs."""

import io
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import PIL.Image
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from bigbird_jax.report.arms import standing_for
from bigbird_jax.report.drawing import Look, Plot, inches, plot_panels, row_panels
from bigbird_jax.report.events import CURVES
from bigbird_jax.report.inference import Effect, Estimate
from bigbird_jax.report.quality_tables import SHARES, redundancy
from bigbird_jax.report.runs import Run
from bigbird_jax.report.trial import BASELINES, LOSS, ROUGE_1, ROUGE_2, ROUGE_LSUM, Measure, Trial

DRAWN = (ROUGE_1, ROUGE_2, ROUGE_LSUM, LOSS)
PLAIN = Look("#444444", "o", "-")
# A longer training curve is drawn as this many means of neighbouring steps.
CURVE_POINTS = 40


def scores(trial: Trial, looks: Mapping[str, Look]) -> Plot:
    """Each arm's means."""
    measures = [measure for measure in DRAWN if measure in trial.means]
    figure, panels = row_panels([arm.name for arm in trial.arms], [x.title for x in measures])
    for axes, measure in zip(panels, measures, strict=True):
        axes.set_xlabel(f"{'higher' if measure.better > 0 else 'lower'} is better")
        for row, arm in enumerate(trial.arms):
            if (scores_SxP := arm.scores(measure.key)) is not None:
                _interval(axes, row, trial.means[measure][arm.name], looks[arm.name])
                if (seeds := len(arm.runs)) > 1:
                    axes.plot(scores_SxP.mean(1), [row + 0.3] * seeds, "|k", markersize=4, mew=0.8)
    caption = f"Means over {trial.title}, with Bonferroni-corrected 95% intervals over papers."
    if any(len(arm.runs) > 1 for arm in trial.arms):
        caption += " The ticks under a mean are its seeds."
    return Plot("scores", caption, figure)


def differences(trial: Trial, baseline: str, looks: Mapping[str, Look]) -> Plot:
    """Each arm minus the baseline, paired by paper."""
    effects = {x: each for x in DRAWN if (each := trial.against(baseline, x))}
    figure = _forest(effects, looks, f"minus {baseline}" if len(baseline) < 16 else "difference")
    roles = {arm.name: role for role in BASELINES for arm in standing_for(role, trial.arms)}
    name = "against_" + roles.get(baseline, "first_arm")
    return Plot(name, f"Each arm minus {baseline}, paired by paper. {_key(trial)}", figure)


def factors(trial: Trial) -> Plot | None:
    """The main effects and the interaction."""
    if not (effects := {x: each for x in (ROUGE_1, LOSS) if (each := trial.factors(x))}):
        return None
    caption = f"The effects of the mixer and of the graph, and their interaction. {_key(trial)}"
    return Plot("factors", caption, _forest(effects, {}, "effect", width=5.6))


def repetition(trial: Trial, looks: Mapping[str, Look]) -> Plot:
    """Length, repetition and novelty, beside the references'."""
    rows = redundancy(trial)
    keys = ["summary_words", "repeated_2grams", "repeated_sentences", "new_2grams"]
    keys = [key for key in keys if any(row[key] is not None for row in rows.values())]
    figure, panels = row_panels(list(rows), [SHARES.get(key, "length") for key in keys])
    for axes, key in zip(panels, keys, strict=True):
        scale, unit = (100, "%") if key in SHARES else (1, "words")
        values = [scale * (row[key] or 0) for row in rows.values()]
        colors = [looks[name].color if name in looks else "#bbbbbb" for name in rows]
        axes.barh(range(len(rows)), values, 0.6, color=colors)
        axes.set(xlabel=unit, xlim=(0, 1.05 * max(1, *values)))
        for place, row in enumerate(rows.values()):
            if row[key] is None:
                axes.text(0, place, " not recorded", va="center", color="#777777", size=8)
    return Plot("redundancy", "The summaries' length, repetition and novelty.", figure)


def learning_curves(runs: Sequence[Run], looks: Mapping[str, Look]) -> Plot | None:
    """A line for each run, finished or not."""
    names = [name for name in CURVES if any(run.log.curves[name] for run in runs)]
    if not names:
        return None
    drawn = {run.name: looks[run.name] for run in runs if any(run.log.curves.values())}
    titles = [{"train/loss": "training", "validation/loss": "validation"}[x] for x in names]
    figure, panels = plot_panels(drawn, titles)
    for axes, name in zip(panels, names, strict=True):
        axes.set(xlabel="step", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5], integer=True, min_n_ticks=1))
        for run in runs:
            if points := sorted(run.log.curves[name].items()):
                pieces = np.array_split(np.array(points), min(len(points), CURVE_POINTS))
                look, size = looks[run.name], 3.5 * (len(points) <= 12)
                line = np.array([piece.mean(0) for piece in pieces])
                axes.plot(*line.T, **vars(look), markersize=size, linewidth=1.1)
    caption = (
        f"The loss of each run, finished or not. A curve of more than {CURVE_POINTS} points is "
        "drawn as means of neighbouring steps."
    )
    if len({run.system for run in runs if run.name in drawn}) > 1:
        caption += " Each kind of system has its own objective, so their heights do not compare."
    return Plot("learning_curves", caption, figure)


def block_graphs(runs: Sequence[Run]) -> Plot | None:
    """The picture that each sparse arm logged, from its first seed that has one."""
    images: dict[str, np.ndarray] = {}
    for run in runs:
        is_sparse = run.settings.get("attention.graph") != "dense"
        if is_sparse and run.log.block_graph and run.name not in images:
            try:
                with PIL.Image.open(io.BytesIO(run.log.block_graph), formats=["PNG"]) as image:
                    images[run.name] = np.asarray(image.convert("RGB"))
            except OSError:
                continue
    if not images:
        return None
    left = inches(images) + 0.25
    layers = max(x.shape[1] / x.shape[0] for x in images.values())
    row = min(1.7, 7.4 / layers)
    across, down = left + row * layers + 0.1, (row + 0.05) * len(images)
    figure = Figure((across, down))
    for place, (name, pixels) in enumerate(images.items(), 1):
        bottom = 1 - place / len(images)
        axes = figure.add_axes((left / across, bottom, row * layers / across, row / down))
        axes.imshow(pixels, interpolation="none")
        axes.set_anchor("W")
        axes.set_axis_off()
        figure.text((left - 0.08) / across, bottom + row / down / 2, name, ha="right", va="center")
    caption = (
        "The blocks that each sparse arm attends to in one training paper: a panel for the first "
        "head of each encoder layer, with a row for each query block. Window and global blocks "
        "are blue, and the selector's picks orange."
    )
    return Plot("block_graphs", caption, figure)


def _forest(
    effects: Mapping[Measure, Mapping[str, Effect]],
    looks: Mapping[str, Look],
    label: str,
    width: float = 7.4,
) -> Figure:
    names = list(next(iter(effects.values())))
    figure, panels = row_panels(names, [measure.title for measure in effects], width)
    for axes, each in zip(panels, effects.values(), strict=True):
        axes.set_xlabel(label)
        axes.axvline(0, color="#444444", linewidth=0.9)
        _magnify_the_middle(axes, each.values())
        rows = [(names.index(name), x, looks.get(name, PLAIN)) for name, x in each.items()]
        for row, effect, look in rows:
            margin = effect.paper_margin if math.isfinite(effect.paper_margin) else 0
            ends = effect.value - margin, effect.value + margin
            axes.plot(ends, (row, row), color=look.color, lw=3, solid_capstyle="butt")
        # With very few seeds, the thin bars are so long that all else would shrink to a point.
        axes.margins(x=0.25)
        furthest = axes.get_xlim()
        axes.margins(x=0.05)
        for row, effect, look in rows:
            _interval(axes, row, effect, look, is_filled=effect.is_found)
        axes.set_xlim(*np.clip(axes.get_xlim(), *furthest))
    return figure


def _magnify_the_middle(axes: Axes, effects: Collection[Effect]) -> None:
    """One far-off arm would shrink the others' intervals to less than their marks."""
    narrowest = min(effect.paper_margin for effect in effects)
    if max(abs(effect.value) for effect in effects) > 50 * narrowest > 0:
        linear = 10.0 ** math.ceil(math.log10(2 * narrowest))
        axes.set_xscale("symlog", linthresh=linear, linscale=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.set_title(f"{axes.get_title()} (log past {linear:g})")


def _interval(axes: Axes, row: int, estimate: Estimate, look: Look, is_filled: bool = True) -> None:
    if math.isfinite(estimate.margin):
        axes.plot((estimate.low, estimate.high), (row, row), color=look.color, linewidth=1)
    face = look.color if is_filled else "white"
    axes.plot(estimate.value, row, color=look.color, marker=look.marker, markerfacecolor=face)


def _key(trial: Trial) -> str:
    bars = "Bars are simultaneous 95% intervals over papers alone, for one seed."
    if trial.counts_seeds:
        bars = (
            "Thick bars are simultaneous 95% intervals over papers. Thin ones add the seeds, and "
            "are cut at the panel's edge."
        )
    return f"{bars} A mark is filled where its whole interval leaves out 0."
