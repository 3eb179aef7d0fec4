"""The tables of scores, of their comparisons, and of redundancy."""

from collections.abc import Sequence

import numpy as np

from bigbird_jax.metrics.redundancy import repetition
from bigbird_jax.report.arms import Arm, mean
from bigbird_jax.report.exports import Strong, Table
from bigbird_jax.report.inference import POWER, Effect
from bigbird_jax.report.speed import Timing, flaws, has_mixed_kernels
from bigbird_jax.report.trial import LOSS, ROUGE_1, Measure, Trial
from bigbird_jax.report.wording import MISSING, figures, listed, number, span, with_margin

SHARES = {
    "repeated_1grams": "repeated words",
    "repeated_2grams": "repeated bigrams",
    "repeated_3grams": "repeated trigrams",
    "repeated_sentences": "repeated sentences",
    "new_1grams": "new words",
    "new_2grams": "new bigrams",
    "new_3grams": "new trigrams",
}
REFERENCES = "(the references)"


def main_table(trial: Trial, timings: Sequence[Timing]) -> Table:
    """A row for each arm. Its times are real ones, and all from one kind of machine."""
    columns = ["arm", "seeds", *(measure.title for measure in trial.means)]
    rows = [
        [x.name, str(len(x.runs))]
        + [with_margin(each.get(x.name), measure.digits) for measure, each in trial.means.items()]
        for x in trial.arms
    ]
    note = (
        f"Means over {trial.title}, with 95% intervals over papers, Bonferroni-corrected for the "
        "whole table. They leave out variation across seeds, and their overlap is no test: the "
        "paired comparisons are. ROUGE is stemmed F1."
    )
    if LOSS in trial.means:
        note += " Loss is in nats a token, each paper counting equally."
    if trial.other_losses:
        note += f" That of {listed(trial.other_losses)} may be over other tokens than the rest."
    for arm in trial.arms:
        if arm.first.system == "lead":
            note += f" The row {arm.name} is Lead-{arm.first.settings.get('lead_sentences')}."
    timing = timings[0]
    if timing.flaw:
        note += f" Times are left out, since {flaws(timings)}."
    else:
        columns += ["seconds", "memory, GB", "attention"]
        costs = {
            arm.name: [
                figures(timing.shapes[arm.name].median),
                number(gigabytes(arm), 1),
                ", ".join(arm.paths) or MISSING,
            ]
            for arm in timing.arms
        }
        rows = [row + costs.get(row[0], [MISSING] * 3) for row in rows]
        note += f" Seconds are the median for a summary, on {timing.hardware}."
        note += " Memory is the peak of the whole run's process, training included."
        if len(timings) > 1:
            note += " Both leave out runs on other hardware, and runs whose times are spoiled."
        if has_mixed_kernels(timing.arms):
            note += " The times set fused attention against unfused."
    return Table(f"Scores on {trial.title}", columns, rows, note)


def gigabytes(arm: Arm, key: str = "peak_memory_bytes") -> float | None:
    """The highest peak of any seed."""
    return max((run.result.get(key) or 0 for run in arm.runs), default=0) / 1e9 or None


def comparison_tables(trial: Trial, baseline: str) -> list[Table]:
    """A table for each measure, of every other arm minus the baseline."""
    return [
        _effects(f"{measure.title}: each arm minus {baseline}", "arm", effects, trial, measure)
        for measure in trial.families
        if (effects := trial.against(baseline, measure))
    ]


def factor_tables(trial: Trial) -> list[Table]:
    """A table for each measure, of the main effects and the interaction."""
    return [
        _effects(f"{measure.title}: the two factors", "effect", effects, trial, measure)
        for measure in trial.families
        if (effects := trial.factors(measure))
    ]


def recall_table(trial: Trial) -> Table | None:
    """F1 favours a summary of the reference's length, and extracted sentences have their own."""
    if all(arm.first.system in ("transformer", "lead") for arm in trial.arms):
        return None
    measures = [measure for measure in trial.means if measure is not LOSS]
    rows = [
        [arm.name, number(arm.mean("summary_words"), 0)]
        + [number(arm.mean(f"{measure.key}_recall"), 1) for measure in measures]
        + [number(x and x / 1e6, 1) for x in map(arm.cost, ("parameters", "head_parameters"))]
        for arm in trial.arms
    ]
    columns = ["arm", "words", *(f"{measure.title} recall" for measure in measures)]
    note = "Recall rises with a summary's length. Weights are in millions; the head is BertSum's."
    return Table("Recall and size", [*columns, "weights", "of the head"], rows, note)


def variation_table(trial: Trial) -> Table:
    """The spread across papers, beside that across seeds."""
    measures = [measure for measure in (ROUGE_1, LOSS) if measure in trial.means]
    columns = ["arm"]
    for measure in measures:
        columns += [f"{measure.title}: SD across papers", "SD across seeds", "each seed's mean"]
    rows = [[x.name, *(c for m in measures for c in _variation(x, m))] for x in trial.arms]
    note = (
        "Across papers: of each paper's mean over seeds. Across seeds: of each run's mean over "
        "papers, which one seed cannot give."
    )
    return Table("Variation across papers and across seeds", columns, rows, note)


def redundancy(trial: Trial) -> dict[str, dict[str, float | None]]:
    """For each arm and for the references, the mean length in words and the mean of each share."""
    rows = {x.name: {key: x.mean(key) for key in ("summary_words", *SHARES)} for x in trial.arms}
    references = [
        {"summary_words": paper["reference_words"], **repetition(paper["reference"])}
        if "reference" in paper
        else {"summary_words": paper["reference_words"]}
        for paper in trial.arms[0].first.papers
    ]
    keys = ("summary_words", *SHARES)
    return rows | {REFERENCES: {key: mean(x.get(key) for x in references) for key in keys}}


def redundancy_table(trial: Trial) -> Table:
    """Length, repetition and novelty."""
    rows = [
        [name, number(row["summary_words"], 0)]
        + [MISSING if (share := row[key]) is None else f"{share:.1%}" for key in SHARES]
        for name, row in redundancy(trial).items()
    ]
    note = (
        "Means over summaries. Repeated: the share that came earlier in the same summary. "
        "New: the share that is nowhere in the article."
    )
    models = [x for x in trial.arms if "decode.no_repeat_ngram" not in x.first.traits.unread]
    if any(arm.first.settings.get("decode.no_repeat_ngram") for arm in models):
        note += " decode.no_repeat_ngram was on, which hides how much a model would repeat itself."
    return Table("Length, repetition and novelty", ["arm", "words", *SHARES.values()], rows, note)


def _effects(
    title: str, first: str, effects: dict[str, Effect], trial: Trial, measure: Measure
) -> Table:
    digits, rows = measure.digits + 1, []
    for name, x in effects.items():
        rows.append(
            [
                name,
                number(x.value, digits, "+"),
                _finding(x, measure),
                span(x.value - x.paper_margin, x.value + x.paper_margin, digits, "+"),
                "<0.001" if x.p is not None and x.p < 0.001 else number(x.p, 3),
                number(x.size, 2, "+"),
                *[span(x.low, x.high, digits, "+")] * trial.counts_seeds,
                number(x.detectable, digits),
            ]
        )
    columns = [first, "difference", "finding", "interval over papers", "corrected p", "effect size"]
    columns += [*["with seeds too"] * trial.counts_seeds, f"detectable ({POWER:.0%})"]
    return Table(title, columns, rows, is_folded=measure not in (ROUGE_1, LOSS))


def _finding(effect: Effect, measure: Measure) -> str:
    word = "better" if effect.value * measure.better > 0 else "worse"
    if effect.is_found and effect.counts_seeds:
        return Strong(word)
    if effect.is_found_in_these_runs:
        return f"{word} in these runs"
    return "cannot be tested" if effect.p is None else "not detectable"


def _variation(arm: Arm, measure: Measure) -> list[str]:
    if (scores_SxP := arm.scores(measure.key)) is None:
        return [MISSING] * 3
    spreads = [
        number(float(np.std(x, ddof=1)) if len(x) > 1 else None, measure.digits + 1)
        for x in (scores_SxP.mean(0), scores_SxP.mean(1))
    ]
    return [*spreads, ", ".join(number(x, measure.digits) for x in scores_SxP.mean(1))]
