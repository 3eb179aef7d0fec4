"""What a reader must know before comparing the report's rows."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bigbird_jax.report.arms import Arm, grouped, material
from bigbird_jax.report.runs import Run
from bigbird_jax.report.speed import Timing, has_mixed_kernels
from bigbird_jax.report.trial import Trial
from bigbird_jax.report.wording import (
    FROZEN_NOTE,
    busy_note,
    limit_note,
    listed,
    other_documents_note,
    overlap_note,
    versions_note,
)
from bigbird_jax.study.reuse import text_version


def caveats(runs: Sequence[Run], trials: Mapping[Trial, Sequence[Timing]]) -> list[str]:
    """A paragraph for each way in which the runs are unfinished or unlike."""
    notes = []
    for status, group in grouped(runs, lambda run: run.status).items():
        if status != "finished":
            labels = listed(run.label for run in group)
            notes.append(f"Left out as {status}, {len(group)} of {len(runs)} runs: {labels}.")
    if len(trials) > 1:
        each = "; ".join(f"{x.title} for {listed(arm.name for arm in x.arms)}" for x in trials)
        notes.append(
            "The runs were scored on different papers, so each sample has a part of its own and "
            f"nothing is compared across them: {each}."
        )
    for trial, timings in trials.items():
        notes += _of_trial(trial, timings)
    notes += _of_software([run for run in runs if run.status == "finished"])
    return list(dict.fromkeys(notes))


def own_settings(arms: Sequence[Arm]) -> dict[str, dict[str, Any]]:
    """For each arm, the settings in which it departs from most of the others."""
    facts = {arm.name: material(arm.first) for arm in arms}
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for settings in facts.values():
        for name, value in settings.items():
            counts[name][repr(value)] += 1
    return {
        arm: {
            name: value
            for name, value in settings.items()
            if repr(value) != counts[name].most_common(1)[0][0]
            and name not in ("attention.mixer", "attention.graph", "system")
        }
        for arm, settings in facts.items()
    }


def _of_trial(trial: Trial, timings: Sequence[Timing]) -> Iterator[str]:
    runs = [run for arm in trial.arms for run in arm.runs]
    if seen := max(run.request.get("scored_in_training") or 0 for run in runs):
        yield overlap_note(seen)
    if cut := {run.label: run.result for run in runs if run.result.get("hit_limit")}:
        yield limit_note(cut)
    if len(machines := dict.fromkeys(timing.hardware for timing in timings)) > 1:
        yield (
            f"The runs were timed on different hardware: {'; '.join(machines)}. Times and memory "
            "are compared only within one kind of machine. Scores are compared across all."
        )
    if any(timing.is_quick for timing in timings):
        yield "Times from runs with quick_compile say nothing of speed."
    if busy := [run for x in timings if x.is_busy for arm in x.arms for run in arm.runs]:
        yield busy_note({run.label: run.result["stolen_share"] for run in busy})
    for timing in timings:
        if has_mixed_kernels(timing.arms):
            paths = grouped((x for x in timing.arms if x.paths), lambda x: " and ".join(x.paths))
            each = "; ".join(f"{k}: {listed(x.name for x in arms)}" for k, arms in paths.items())
            yield f"The times set fused attention against unfused ({each})."
    if variants := [arm.name for arm in trial.arms if arm.name != arm.first.name]:
        yield f"Seeds that ran under different settings are separate rows: {listed(variants)}."
    if len(set(map(tuple, trial.seeds.values()))) > 1:
        yield (
            "The arms did not all run with the same seeds. A seed sets the training papers for "
            "every arm alike, so each comparison keeps to the seeds that its arms share, if any, "
            "and need not equal the difference of their means."
        )
    if bounds := [arm.name for arm in trial.arms if arm.is_upper_bound]:
        yield (
            f"No real system could do what {listed(bounds)} did: choose its text by the reference. "
            "An upper bound is never named as the best, and is not on the frontier."
        )
    if frozen := [arm.name for arm in trial.arms if material(arm.first).get("bertsum.freeze")]:
        yield f"{listed(frozen)}: {FROZEN_NOTE}"
    if trial.other_losses:
        yield (
            f"The loss of {listed(trial.other_losses)} is compared with no other, since it may be "
            "over other tokens: the checkpoint, the vocabulary or the target length differs."
        )
    six = [arm for arm in trial.arms if arm.name in trial.cells.values()]
    if names := sorted({name for each in own_settings(six).values() for name in each}):
        yield (
            f"Besides mixer and graph, {listed(arm.name for arm in six)} differ in "
            f"{listed(names)}, which their comparisons take in too."
        )


def _of_software(runs: Sequence[Run]) -> Iterator[str]:
    if len(by_version := grouped(runs, lambda run: text_version(run.result))) > 1:
        yield versions_note({k: [run.label for run in group] for k, group in by_version.items()})
    if labels := [run.label for run in runs if run.request.get("earlier_inputs")]:
        yield other_documents_note(labels)
    # A user's own selector is in the fingerprint of its arm alone, which is no difference.
    digests = {item for run in runs for item in run.request.get("code", {}).items()}
    if len(digests) > len(dict(digests)):
        yield "The runs were not all made by the same code."
    if reused := [run.label for run in runs if run.request.get("reused_code")]:
        yield f"Kept with --reuse after the code had changed: {listed(reused)}."
    versions = {
        item
        for run in runs
        for item in [
            *run.environment.get("versions", {}).items(),
            ("XLA_FLAGS", run.environment.get("xla_flags", "")),
        ]
    }
    counts = collections.Counter(name for name, _ in versions)
    if differing := sorted(name for name, count in counts.items() if count > 1):
        yield f"The runs' software differs in {listed(differing)}, which may change their times."
