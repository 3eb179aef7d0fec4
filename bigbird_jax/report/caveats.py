"""What a reader must know before comparing the rows, worded once for the page and the terminal."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from bigbird_jax.config import ARMS, plugins
from bigbird_jax.config.arms import SET_BY_ARMS, parse_arm
from bigbird_jax.report.arms import departures, find_arm, grouped, material
from bigbird_jax.report.runs import Run
from bigbird_jax.report.sample import FACTORS, Sample, factor_contrasts
from bigbird_jax.report.speed import Timing
from bigbird_jax.report.study import Study
from bigbird_jax.report.wording import counted, listed, one_line
from bigbird_jax.runtime.records import text_version

T = TypeVar("T")
FEW_PAPERS, FEW_SEEDS = 100, 3
# Settings that change a summary's time whatever its attention, and what their values are called.
TIMED_SETTINGS = {
    "decode.precision": "precisions",
    "model.precision": "precisions",
}


def caveats(study: Study) -> list[str]:
    """A paragraph for each way in which the runs are unfinished or unlike."""
    notes = list(_of_runs(study))
    for sample in study.samples:
        notes += [*_of_plan(sample, study), *of_settings(sample)]
        notes += [*_of_scores(sample), *_of_times(sample)]
    return list(dict.fromkeys(map(one_line, [*notes, *_of_software(study)])))


def of_timing(timing: Timing) -> Iterator[str]:
    """The warnings that go wherever these times go: on a figure, or in a table's caption."""
    if timing.flaw:
        runs = listed(run for arm in timing.arms for run in arm.runs)
        yield f"The times of {runs} say nothing of speed: {timing.flaw}."
    if (count := timing.seconds[timing.baseline].shape[1]) < len(timing.baseline.first.papers):
        yield f"The times are of {counted(count, 'paper')}, since the others went in batches."
    attending = [arm for arm in timing.arms if arm.paths]
    if each := _differing(attending, lambda arm: " and ".join(arm.paths)):
        yield f"The times are across attention back ends ({each})."
    for name, kinds in TIMED_SETTINGS.items():
        known = {x: x.first.settings.get(name) for x in timing.arms if x.first.reads(name)}
        if each := _differing([x for x in known if x.first.has_model], known.get):
            yield f"The times are across {kinds}, since {name} differs ({each})."


def of_settings(sample: Sample) -> Iterator[str]:
    """The settings that only some arms have, and that their names do not show."""

    def unnamed(run: Run) -> str:
        name, points = parse_arm(run.arm)
        shown = {*SET_BY_ARMS, *ARMS.get(name, ()), *points}
        own = {k: x for k, x in material(run).items() if k in run.settings and k not in shown}
        # An option that the study sets is stored there as it was typed.
        own = {k: x for k, x in own.items() if not (plugins.is_option(k) and k in run.shared)}
        return ", ".join(f"{k}={x}" for k, x in own.items() if x != run.shared.get(k))

    models = [arm for arm in sample.arms if arm.first.has_model and arm.first.shared]
    groups = grouped(models, lambda arm: unnamed(arm.first))
    if each := "; ".join(f"{listed(arms)}: {text}" for text, arms in groups.items() if text):
        yield f"Some arms have settings of their own ({each})."


def _differing(items: Iterable[T], key: Callable[[T], Hashable]) -> str:
    """Such as "a and b: int8; c: float32". It is empty if all have the same key."""
    groups = grouped(items, key)
    return "; ".join(f"{listed(x)}: {k}" for k, x in groups.items()) if len(groups) > 1 else ""


def _of_runs(study: Study) -> Iterator[str]:
    statuses = [(run.status, str(run)) for run in study.runs]
    statuses += [("pending", label) for label in study.unstarted]
    for status, group in grouped(statuses, lambda pair: pair[0]).items():
        if status != "finished":
            labels = listed(label for _, label in group)
            yield f"Left out as {status}, {len(group)} of {len(statuses)} runs: {labels}."
    yield from (f"{x} failed: {x.result['error']}" for x in study.runs if x.result.get("error"))
    if len(study.samples) > 1:
        each = " | ".join(f"{listed(sample.arms)} ({sample.title})" for sample in study.samples)
        yield f"These groups do not compare, since they were scored on different papers: {each}."
    shared = {run.source: run.shared for run in study.runs}
    names = {name for run in study.runs for name in material(run) if name in run.shared}
    differences = [
        f"{name} ({each})"
        for name in sorted({*names, "data.source", "model.init"})
        if (each := _differing(shared, {k: repr(x.get(name)) for k, x in shared.items()}.get))
    ]
    if differences:
        yield f"The work folders differ in {', '.join(differences)}."


def _of_plan(sample: Sample, study: Study) -> Iterator[str]:
    plan = study.plan
    if not sample.has_planned_metric:
        yield f"No arm has {plan.primary_metric}, so {sample.primary.label} ranks them."
    if plan.baseline and find_arm(plan.baseline, sample.baselines) is None:
        yield f"The baseline on {sample.title} is {sample.baseline}: {plan.baseline} has no score."
    if sample.unmade:
        yield f"Planned, but with no scores to compare on {sample.title}: {listed(sample.unmade)}."
    seeds = max(len(arm.runs) for arm in sample.arms)
    if len(sample.arms) > 1 and (sample.num_papers < FEW_PAPERS or seeds < FEW_SEEDS):
        yield (
            f"So small a run cannot rank the arms by their means alone: with {sample.title} and "
            f"{counted(seeds, 'seed')}, go by the findings and not by the order of the rows."
        )
    if len(set(map(tuple, sample.seeds.values()))) > 1:
        yield (
            "The arms did not all run with the same seeds. A comparison keeps to those that its "
            "arms share, if any, so it need not equal the difference of their means. An arm with "
            "one seed is assumed to vary as much as the others."
        )


def _of_scores(sample: Sample) -> Iterator[str]:
    runs = [run for arm in sample.arms for run in arm.runs]
    if seen := max(run.request.get("scored_in_training") or 0 for run in runs):
        yield (
            f"{seen:,} of the scored papers are also in the training set, which flatters the "
            "scores of any trained model."
        )
    if cut := [f"{x} ({n} of {len(x.papers)})" for x in runs if (n := x.result.get("hit_limit"))]:
        yield f"Summaries that hit decode.max_length, and were scored as cut: {listed(cut)}."
    if tokens := sample.tokens_read():
        each = _differing(tokens, lambda arm: f"{tokens[arm]:,.0f}")
        yield f"The models read different numbers of tokens of the mean article ({each})."
    if each := _differing(runs, lambda run: f"version {text_version(run.result)}"):
        yield (
            f"Scores under different versions of the text handling do not compare ({each}). To "
            "score a run again with the same weights, delete its result.json and run the grid."
        )
    if earlier := [run for run in runs if run.request.get("earlier_inputs")]:
        yield (
            "Trained, wholly or in part, on other documents than data.source gives now: "
            f"{listed(earlier)}. They were read under an earlier version of the text handling, and "
            "the files may also have been edited since."
        )
    namesakes = grouped(sample.arms, lambda arm: arm.first.arm).values()
    if apart := [arm for arms in namesakes if len(arms) > 1 for arm in arms]:
        yield f"These runs of one arm are no repeats, so they are separate rows: {listed(apart)}."
    if bounds := [arm for arm in sample.arms if arm.first.traits.is_upper_bound]:
        yield f"No real system could do what {listed(bounds)} did: choose text by the reference."
    if sample.other_losses:
        yield (
            f"The loss of {listed(sample.other_losses)} is compared with no other, since it may be "
            "over other tokens: the checkpoint, the vocabulary or the target length differs."
        )
    crossed = list({arm: None for x in factor_contrasts(sample.cells).values() for arm in x})
    if names := sorted({name for x in departures(crossed).values() for name in x} - {*FACTORS}):
        yield f"Besides mixer and graph, {listed(crossed)} differ in {listed(names)}."


def _of_times(sample: Sample) -> Iterator[str]:
    if len(machines := dict.fromkeys(timing.hardware for timing in sample.timings)) > 1:
        yield (
            f"The runs were timed on different hardware: {'; '.join(machines)}. Times and memory "
            "are compared only within one kind of machine. Scores are compared across all."
        )
    for timing in sample.timings:
        yield from of_timing(timing)
    settings = {arm: material(arm.first).items() for arm in sample.arms}
    if frozen := [a for a in settings if any(x for k, x in settings[a] if k.endswith(".freeze"))]:
        yield (
            f"The training time of {listed(frozen)} is the head's alone. The frozen encoder also "
            "read each training paper once, which takes as long as a summary does."
        )


def _of_software(study: Study) -> Iterator[str]:
    runs = [run for run in study.runs if run.status == "finished" and run.environment]
    # A file that only some of the runs use is no difference.
    digests = {item for run in runs for item in run.request.get("code", {}).items()}
    if len(digests) > len(dict(digests)):
        yield "The runs were not all made by the same code."
    if reused := [run for run in runs if run.request.get("reused_code")]:
        yield f"Made, wholly or in part, by code that has since changed: {listed(reused)}."
    versions = {item for run in runs for item in run.environment.get("versions", {}).items()}
    versions |= {("XLA_FLAGS", run.environment.get("xla_flags", "")) for run in runs}
    if names := [k for k, each in grouped(versions, lambda x: x[0]).items() if len(each) > 1]:
        yield f"The runs' software differs in {listed(sorted(names))}, which may change times."
