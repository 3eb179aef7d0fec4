"""From the documents' measurements to figures with intervals, as JSON and as text."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.stats

from bigbird_jax.report.table import align
from bigbird_jax.selection.measure import LEVEL, Measured


def summarise(names: Sequence[str], documents: Sequence[Measured]) -> dict[str, Any]:
    """Each figure is a ratio of sums over documents, with a 95% bootstrap interval over them."""
    rows_P, best_PxY, mass_PxSxY, seconds_PxS, divergence_PxS, intervals = map(
        np.array, zip(*documents, strict=True)
    )
    best_P, mass_PxS, ones_P = best_PxY.sum(1), mass_PxSxY.sum(2), np.ones(len(documents))

    def column(x_PxS: np.ndarray, name: str) -> np.ndarray:
        """That selector's, or NaN if it was not run."""
        return x_PxS[:, names.index(name)] if name in names else np.nan * ones_P

    selectors = {}
    for s, name in enumerate(names):
        added_P = seconds_PxS[:, s] - column(seconds_PxS, "none")
        selectors[name] = {
            "mass": ratio(mass_PxS[:, s], rows_P * best_PxY.shape[1]),
            "share_of_oracle": ratio(mass_PxS[:, s], best_P),
            "share_less_bayes": ratio(mass_PxS[:, s] - column(mass_PxS, "bayes"), best_P),
            "seconds": ratio(seconds_PxS[:, s], ones_P),
            "added_seconds": ratio(added_P, ones_P),
            "kl": ratio(divergence_PxS[:, s], ones_P),
            "kl_over_random": ratio(divergence_PxS[:, s], column(divergence_PxS, "random")),
            "share_by_layer": list(map(ratio, mass_PxSxY[:, s].T, best_PxY.T)),
        }
    kinds = enumerate(("unseen", "shortlisted", "picked"))
    coverage = {kind: ratio(*intervals[:, number].T) for number, kind in kinds}
    return {"selectors": selectors, "coverage": {"level": LEVEL, **coverage}}


def ratio(top_P: np.ndarray, bottom_P: np.ndarray) -> dict[str, float | None] | None:
    """sum(top) / sum(bottom), or None if there is no such number. One document has no interval."""
    if not np.isfinite(top_P.sum()) or not bottom_P.sum() > 0:
        return None
    ends = [np.nan] * 2
    if len(top_P) > 1:
        with np.errstate(invalid="ignore", divide="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", scipy.stats.DegenerateDataWarning)
            ends = scipy.stats.bootstrap(
                (top_P, bottom_P),
                lambda top, bottom, axis: top.sum(axis) / bottom.sum(axis),
                paired=True,
                method="percentile",
                random_state=0,
            ).confidence_interval
    low, high = (float(x) if np.isfinite(x) else None for x in ends)
    return {"value": float(top_P.sum() / bottom_P.sum()), "low": low, "high": high}


def format_summary(summary: dict[str, Any]) -> str:
    """The main table, the table of layers, and the GP's coverage."""
    selectors, coverage = summary["selectors"], summary["coverage"]
    columns = {
        "mass %": ("mass", 100, 1),
        "% of oracle": ("share_of_oracle", 100, 1),
        "less bayes": ("share_less_bayes", 100, 1),
        "added ms": ("added_seconds", 1000, 0),
        "KL": ("kl", 1, 3),
        "KL / random's": ("kl_over_random", 1, 2),
    }
    main, layers = [["selector", *columns]], []
    for name, figures in selectors.items():
        main.append([name, *(_text(figures[key], *style) for key, *style in columns.values())])
        by_layer = (_text(x, 100, 1).partition(" ")[0] for x in figures["share_by_layer"])
        layers.append([name, *by_layer])
    layers.insert(0, ["% of oracle, by layer", *map(str, range(len(layers[0]) - 1))])
    return "\n".join(
        [
            "{model}, {mixer}: {documents} documents (split: {split}) at up to {length:,} tokens, "
            "in blocks of {block_size}, with {num_extra} extra.".format(**summary["settings"]),
            *("", *align(main), "", *align(layers), ""),
            "In brackets: 95% bootstrap intervals over documents. Mass is the share of a row's "
            "attention in its extra blocks. Time is for one document's attention, beyond none's.",
            *(["The oracle takes quadratic time."] if "oracle" in selectors else []),
            f"In the GP's last round, its {coverage['level']:.0%} interval holds the true value in "
            f"{_text(coverage['unseen'], 100, 1)}% of the unseen cells, "
            f"{_text(coverage['shortlisted'], 100, 1)}% of those on the shortlist, and "
            f"{_text(coverage['picked'], 100, 1)}% of those that it picks.",
        ]
    )


def _text(figure: dict[str, Any] | None, factor: float, places: int) -> str:
    if figure is None:
        return "-"
    value, *ends = (None if x is None else f"{x * factor:.{places}f}" for x in figure.values())
    return f"{value}" if None in ends else f"{value} [{ends[0]}, {ends[1]}]"
