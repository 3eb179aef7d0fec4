"""What the page holds, in order."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bigbird_jax.report import quality_figures, quality_tables, speed_figures, speed_tables
from bigbird_jax.report.answers import NOT_TIMED
from bigbird_jax.report.arms import grouped
from bigbird_jax.report.caveats import own_settings
from bigbird_jax.report.drawing import Look, Plot, looks_for
from bigbird_jax.report.exports import Table
from bigbird_jax.report.inference import POWER
from bigbird_jax.report.runs import Run
from bigbird_jax.report.speed import Timing, hardware
from bigbird_jax.report.trial import ROUGE_1, Trial
from bigbird_jax.report.wording import MISSING

PAPERS_SHOWN = 10
KEY_SETTINGS = (
    *("data.source", "model.init", "data.max_input_length", "attention.block_size"),
    *("train.steps", "train.batch_size", "train.accumulate", "train.learning_rate"),
    *("decode.beams", "decode.min_length", "decode.max_length", "eval.seed", "model.precision"),
)
# The settings that say what an arm of each system is.
NAMING = {
    "transformer": ("attention.mixer", "attention.graph"),
    "lead": ("lead_sentences",),
    "extractive": ("extract.method", "extract.sentences"),
    "bertsum": ("system", "bertsum.head", "bertsum.freeze"),
    "dmca": ("system", "dmca.layers"),
}


@dataclasses.dataclass(frozen=True)
class SideBySide:
    """One paper's reference, and each arm's prediction for it."""

    id: str
    reference: str
    predictions: dict[str, dict[str, Any]]


Block = str | Table | Plot | SideBySide


@dataclasses.dataclass(frozen=True)
class Section:
    """A heading, and the paragraphs, tables, figures and summaries under it."""

    title: str
    blocks: list[Block]
    part: int = 1
    """Counts the samples of papers."""


def sections(runs: Sequence[Run], trials: Mapping[Trial, Sequence[Timing]]) -> Iterator[Section]:
    """Those that the runs have something for."""
    looks = looks_for([*(arm.name for x in trials for arm in x.arms), *(run.name for run in runs)])
    for part, (trial, timings) in enumerate(trials.items(), 1):
        scores = quality_tables.main_table(trial, timings), quality_figures.scores(trial, looks)
        repetition = quality_figures.repetition(trial, looks)
        blocks: dict[str, Sequence[Block | None]] = {
            "Scores": [
                *scores,
                quality_tables.recall_table(trial),
                quality_tables.variation_table(trial),
            ],
            "Paired comparisons": _comparisons(trial, looks),
            "Mixer and graph": _factors(trial),
            **{
                "Speed" + f" on {timing.title}" * (len(timings) > 1): _speed(timing, trial, looks)
                for timing in timings
            },
            "Redundancy": [repetition, quality_tables.redundancy_table(trial)],
            "Summaries": _summaries(trial),
        }
        yield from _filled(blocks, part, f" (sample {part}: {trial.title})" * (len(trials) > 1))
    yield from _filled(
        {
            "Block graphs": [quality_figures.block_graphs(runs)],
            "Learning curves": [quality_figures.learning_curves(runs, looks)],
            "Runs": [_runs_table(runs), *map(_settings_table, trials)],
        }
    )


def _filled(
    blocks: Mapping[str, Sequence[Block | None]], part: int = 1, suffix: str = ""
) -> Iterator[Section]:
    for title, each in blocks.items():
        if present := [block for block in each if block is not None]:
            yield Section(title + suffix, present, part)


def _comparisons(trial: Trial, looks: Mapping[str, Look]) -> list[Block]:
    if not trial.baselines:
        return []
    seeds = "No arm was trained twice, so the study cannot say how likely that is."
    if trial.counts_seeds:
        freedom = trial.families[ROUGE_1].seed_freedom
        seeds = (
            "A finding in bold also clears a wider interval that allows for seeds, so that "
            "identical arms would give one at most 5% of the time. The seeds' variance has "
            f"{freedom} degree{'s' * (freedom > 1)} of freedom; more seeds narrow that interval."
        )
    blocks: list[Block] = [
        "Arms are compared paper by paper with a t-test, averaged over the seeds that they share. "
        f"Intervals and p-values are Bonferroni-corrected for {trial.tests} tests: every "
        "pair of arms and every effect of the two factors, on every measure. If all the trained "
        "models were equally good, the chance of any finding would be at most 5%. The effect size "
        "is Cohen's d for pairs. Detectable is the true difference that would be found "
        f"{POWER:.0%} of the time.",
        "A finding “in these runs” is about these trained models, and another seed might undo it. "
        + seeds,
    ]
    for baseline in trial.baselines:
        blocks.append(quality_figures.differences(trial, baseline, looks))
        blocks += quality_tables.comparison_tables(trial, baseline)
    return blocks


def _factors(trial: Trial) -> list[Block | None]:
    if not trial.contrasts:
        return []
    words = (
        "The mixer's effect is averaged over the graphs, and a graph's over both mixers. An "
        "interaction is a graph's effect under AFT, minus its effect under softmax: better means "
        "that the first-named graph suits AFT more."
    )
    return [words, quality_figures.factors(trial), *quality_tables.factor_tables(trial)]


def _speed(timing: Timing, trial: Trial, looks: Mapping[str, Look]) -> list[Block | None]:
    tables = [speed_tables.seconds_table(timing), speed_tables.costs_table(timing)]
    exponents = speed_tables.growth_table(timing) if timing.growth else None
    return [
        NOT_TIMED.format(timing.flaw) if timing.flaw else f"Timed on {timing.hardware}.",
        *(speed_figures.violins(timing, looks), tables[0]),
        speed_figures.against_length(timing, looks),
        *(speed_figures.growth(timing, looks), exponents),
        *(speed_figures.costs(timing), tables[1]),
        speed_figures.score_against_time(timing, trial.means[ROUGE_1], looks),
    ]


def _summaries(trial: Trial) -> list[Block]:
    if not (arms := [arm for arm in trial.arms if "prediction" in arm.first.papers[0]]):
        return []
    places = np.random.RandomState(0).permutation(trial.num_papers)[:PAPERS_SHOWN]
    blocks: list[Block] = [
        f"{len(places)} of the {trial.title}, drawn at random, as each arm's first seed summarized "
        "them. The rest are in each run's predictions.jsonl."
    ]
    for place in places:
        papers = {arm.name: arm.first.papers[place] for arm in arms}
        paper = papers[arms[0].name]
        blocks.append(SideBySide(paper["id"], paper["reference"], papers))
    return blocks


def _runs_table(runs: Sequence[Run]) -> Table:
    rows = []
    for run in runs:
        commit = (run.environment.get("commit") or MISSING)[:8]
        status = run.status + (f": {error}" if (error := run.result.get("error")) else "")
        if run.status == "incomplete":
            status += ": its predictions.jsonl is missing, or does not match its result.json"
        rows.append(
            [
                run.label,
                status,
                str(len(run.papers)),
                run.result.get("attention_path") or MISSING,
                hardware(run) if run.environment else MISSING,
                commit + ", with changes" * bool(run.environment.get("uncommitted_changes")),
            ]
        )
    columns = ["run", "status", "papers", "attention", "hardware", "commit"]
    return Table("Each run", columns, rows, is_prose=True)


def _settings_table(trial: Trial) -> Table:
    models = [arm for arm in trial.arms if arm.has_model]
    settings = [arm.first.settings for arm in models or trial.arms]
    usual = {
        name: max(grouped(values, repr).values(), key=len)[0]
        for name in (KEY_SETTINGS if models else ("data.source", "eval.seed"))
        if (values := [each[name] for each in settings if name in each])
    }
    own = own_settings(models)
    for arm in trial.arms:
        chosen = NAMING.get(arm.first.system, ("system",))
        named = {name: arm.first.settings.get(name) for name in chosen}
        own[arm.name] = named | own.get(arm.name, {})
    rows = [
        [name, ", ".join(f"{key}={value!r}" for key, value in each.items())]
        for name, each in [("most arms", usual), *((x.name, own[x.name]) for x in trial.arms)]
    ]
    note = "Each run's run.json has all its settings."
    return Table(f"Settings, for the {trial.title}", ["arm", "settings"], rows, note, is_prose=True)
