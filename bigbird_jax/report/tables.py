"""The rows of the tables in the sections that a reader opens. The template has their words."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from bigbird_jax.metrics.redundancy import repetition
from bigbird_jax.report.arms import departures, material, mean
from bigbird_jax.report.exports import Row
from bigbird_jax.report.ranking import finding
from bigbird_jax.report.runs import DEFAULTS, Run
from bigbird_jax.report.sample import Effects, Sample
from bigbird_jax.report.speed import Timing, hardware
from bigbird_jax.report.wording import number, significant, with_margin

REDUNDANCY = {
    "summary_words": "words",
    **{f"repeated_{n}grams": f"repeated {n}-grams" for n in (1, 2, 3)},
    "repeated_sentences": "repeated sentences",
    **{f"new_{n}grams": f"new {n}-grams" for n in (1, 2, 3)},
}


def comparisons(effects: Effects) -> Iterator[Row]:
    """A row for each comparison on each metric."""
    for metric, each in effects.items():
        for name, x in each.items():
            yield {
                "comparison": str(name),
                "metric": metric.label,
                "difference": number(x.value, metric.digits + 1, "+"),
                "finding": finding(x, metric),
                "± over papers": number(x.paper_margin, metric.digits + 1),
                "± with seeds": number(x.margin if x.counts_seeds else None, metric.digits + 1),
                "p over papers": "<0.001" if x.p is not None and x.p < 0.001 else number(x.p, 3),
                "effect size": number(x.size, 2, "+"),
                "detectable": number(x.detectable, metric.digits + 1),
            }


def scores(sample: Sample) -> Iterator[Row]:
    """Every metric with its interval, and how the primary one varies."""
    for arm in sample.arms:
        row: Row = {"arm": arm.label}
        row |= {m.label: with_margin(x.get(arm), m.digits) for m, x in sample.means.items()}
        row |= {f"{m.label} recall": arm.mean(f"{m.name}_recall") for m in sample.means}
        for axis, across in enumerate(("papers", "seeds")):
            means = arm.scores(sample.primary.name).mean(axis)
            spread = means.std(ddof=1) if len(means) > 1 else None
            row[f"{sample.primary.label}: SD across {across}"] = spread
        yield row


def redundancy(sample: Sample) -> dict[Any, dict[str, float | None]]:
    """For each arm and for the references, the mean length in words and the mean of each share."""
    papers: dict[Any, list[dict[str, Any]]] = {
        arm: [paper for run in arm.runs for paper in run.papers_with_repetition]
        for arm in sample.arms
    }
    papers["(the references)"] = [
        {"summary_words": x["reference_words"], **repetition(x.get("reference", ""))}
        for x in sample.arms[0].first.papers
    ]
    return {
        k: {key: mean(x.get(key) for x in each) for key in REDUNDANCY} for k, each in papers.items()
    }


def redundancy_rows(sample: Sample) -> Iterator[Row]:
    """The same, under headings."""
    for name, means in redundancy(sample).items():
        yield {"arm": str(name), **{REDUNDANCY[key]: x for key, x in means.items()}}


def costs(timing: Timing) -> Iterator[Row]:
    """Where the time and the memory go."""
    for arm in timing.arms:
        encoding = arm.mean("encode_seconds") and timing.scores(arm, "encode_seconds").mean()
        yield {
            "arm": arm.label,
            "encoding, s": encoding,
            "decoding, s": timing.seconds[arm].mean() - (encoding or 0),
            "papers a second": arm.cost("papers_per_second"),
            "tokens read": arm.mean("input_tokens"),
            "tokens written": arm.mean("output_tokens"),
            "training, s": arm.cost("train_seconds"),
            "compiling, s": arm.cost("compile_seconds"),
            "memory, GB": arm.cost("peak_memory_bytes", 1e9, max),
            "device memory, GB": arm.cost("peak_device_memory_bytes", 1e9, max),
            "weights, millions": arm.cost("parameters", 1e6),
            "in the head": arm.cost("head_parameters", 1e6),
        }


def seconds(timing: Timing) -> Iterator[Row]:
    """The distribution of each arm's seconds, and its ratio to the baseline's."""
    for arm in timing.arms:
        ratio = interval = None
        if x := timing.log_ratios.get(arm):
            ratio = math.exp(x.value)
            # Two papers, or two seeds, can give a margin that is finite and yet overflows.
            if x.margin < math.log(1000):
                low, high = ratio / math.exp(x.margin), ratio * math.exp(x.margin)
                interval = f"{significant(low)} to {significant(high)}"
        yield {
            "arm": arm.label,
            **timing.moments(arm),
            f"ratio to {timing.baseline}": ratio,
            "interval": interval,
            "back end": ", ".join(arm.paths) or None,
        }


def growth(timing: Timing) -> Iterator[Row]:
    """The exponent of each part of the time."""
    for arm, parts in timing.growth.items():
        encoding = parts["encoding"]
        yield {
            "arm": arm.label,
            "tokens": f"{encoding.lengths[0]:,} to {encoding.lengths[-1]:,}",
            **{part: with_margin(x.exponent, 2) for part, x in parts.items()},
            "encoding's growth": None if timing.flaw else encoding.verdict,
        }


def of_runs(runs: Sequence[Run]) -> Iterator[Row]:
    """How and where each was made."""
    for run in runs:
        commit = (run.environment.get("commit") or "")[:8] or None
        is_edited = run.environment.get("uncommitted_changes")
        yield {
            "run": str(run),
            "status": f"{run.status}, from outside" if run.result.get("outside") else run.status,
            "papers": str(len(run.papers)),
            "cut at the limit": number(run.result.get("hit_limit"), 0),
            "started from": run.inputs.get("started from"),
            "hardware": hardware(run) if "backend" in run.environment else None,
            "commit": f"{commit}, with changes" if is_edited else commit,
        }


def settings(sample: Sample) -> Iterator[Row]:
    """What the study changed from the defaults, and then each arm's system and own settings."""
    shared = sample.baseline.first.shared
    rows = {"the study": {k: x for k, x in shared.items() if x != DEFAULTS.get(k)}}
    for arm, own in departures(sample.arms).items():
        top = {k: x for k, x in material(arm.first).items() if "." not in k and k in DEFAULTS}
        rows[arm.label] = top | own
    for name, values in rows.items():
        yield {"arm": name, "settings": ", ".join(f"{k}={x!r}" for k, x in values.items())}
