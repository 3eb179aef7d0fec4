"""A corpus's assessment as a table for the terminal, and its lengths as a figure."""

from pathlib import Path
from typing import Any

import numpy as np

from bigbird_jax.report.corpus import SplitTally
from bigbird_jax.report.table import align
from bigbird_jax.runtime.errors import UserError

BARS = " ▁▂▃▄▅▆▇█"


def format_assessment(assessment: dict[str, Any], tallies: dict[str, SplitTally]) -> str:
    """A column for each split, the overlap between splits, and a small histogram of each length."""
    splits, cut = assessment["splits"], assessment["cut_off_at"]

    def row(title: str, key: str, form: str) -> list[str]:
        values = (facts[key] for facts in splits.values())
        return [title, *("-" if value is None else form.format(value) for value in values)]

    spread = "{0[p10]:,.0f} / {0[median]:,.0f} / {0[p90]:,.0f}"
    lines = align(
        [
            ["", *splits],
            row("documents", "documents", "{:,}"),
            row("skipped (empty or unusable)", "skipped", "{:,}"),
            row("article words, p10 / median / p90", "article_length", spread),
            row("summary words, p10 / median / p90", "summary_length", spread),
            row(f"articles above {cut['length']:,} {cut['unit']}", "cut_off_share", "{:.1%}"),
            row("article words in an English dictionary", "english_share", "{:.1%}"),
            row("summary words found in the article", "summary_in_article_share", "{:.1%}"),
            row("duplicate articles", "duplicates", "{:,}"),
            row("summaries leaked into the article", "leaked_summaries", "{:,}"),
            row("characters that --tokenizer cannot spell", "unspelled_share", "{:.2%}"),
        ]
    )
    lines += ["", *(f"articles in both of {k}: {n:,}" for k, n in assessment["overlap"].items())]
    for kind, lengths in _lengths(tallies).items():
        if everything := [n for each in lengths.values() for n in each]:
            counts, edges = np.histogram(everything, _bins(everything))
            bars = "".join(BARS[int(np.ceil(8 * count / counts.max()))] for count in counts)
            lines.append(f"{kind} words, log scale: {edges[0]:,.0f} {bars} {max(everything):,}")
    return "\n".join(lines)


def plot_lengths(tallies: dict[str, SplitTally], path: Path) -> None:
    """Histograms of article and summary lengths, in the format that the file's suffix names."""
    # Imported late: it is slow to load, and most calls draw nothing.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (kind, lengths) in zip(figure.subplots(1, 2), _lengths(tallies).items(), strict=True):
        bins = _bins([n for each in lengths.values() for n in each] or [1]).tolist()
        for split, each in lengths.items():
            weights = np.full(len(each), 100 / max(len(each), 1))
            axes.hist(
                each, bins, weights=weights, histtype="step", label=f"{split} ({len(each):,})"
            )
        axes.set(xscale="log", xlabel=f"words in the {kind}", ylabel="% of the split")
        axes.legend(frameon=False)
    try:
        figure.savefig(path, dpi=150)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write the plot to {path}: {error}") from error


def _lengths(tallies: dict[str, SplitTally]) -> dict[str, dict[str, list[int]]]:
    return {
        "article": {split: each.article_words for split, each in tallies.items()},
        "summary": {split: each.summary_words for split, each in tallies.items()},
    }


def _bins(lengths: list[int]) -> np.ndarray:
    return np.geomspace(max(min(lengths), 1), max(lengths) + 1, 33)
