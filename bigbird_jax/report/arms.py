"""Which runs are repeats of one another, what they are called, and how they differ."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from bigbird_jax.config import RunConfig, fields
from bigbird_jax.report.runs import Run
from bigbird_jax.report.wording import one_line
from bigbird_jax.runtime.records import text_version

T = TypeVar("T")
# The fingerprints that repeats share. Their starting weights may be those of different seeds.
SHARED_INPUTS = ("training documents", "titles", "pretrained files", "outside summaries")


@dataclasses.dataclass(frozen=True)
class Arm:
    """A row of the report: finished runs that differ only in their seed."""

    name: str
    """What commands and report.json call it."""
    label: str = dataclasses.field(compare=False)
    """What a reader sees."""
    runs: tuple[Run, ...] = dataclasses.field(compare=False)

    def __str__(self) -> str:
        return self.label

    @property
    def first(self) -> Run:
        """The run with the lowest seed."""
        return self.runs[0]

    @property
    def is_fixed(self) -> bool:
        """Whether no seed can change its scores, so that its runs are copies and not repeats."""
        if len(self.runs) > 1:
            outputs = (
                [(x["prediction_digest"], x.get("loss")) for x in r.papers] for r in self.runs
            )
            return len(set(map(tuple, outputs))) == 1
        is_rule = not self.first.has_model and not self.first.result.get("outside")
        return is_rule and "random" not in material(self.first).values()

    @property
    def paths(self) -> list[str]:
        """The back ends that computed its attention, where its runs say so."""
        return sorted({x for run in self.runs if (x := run.result.get("attention_path"))})

    def scores(self, key: str) -> np.ndarray:
        """[seeds, papers]: each prediction's number under this key, or NaN if it has none."""
        return np.array([[x.get(key) for x in run.papers] for run in self.runs], float)

    def mean(self, key: str) -> float | None:
        """The mean over the predictions that have a number under this key."""
        return mean(paper.get(key) for run in self.runs for paper in run.papers)

    def cost(self, key: str, unit: float = 1, over_seeds: Callable = np.mean) -> float | None:
        """A figure in result.json, in so large a unit."""
        values = [x for run in self.runs if (x := run.result.get(key))]
        return float(over_seeds(values)) / unit if values else None


def arms_by_sample(runs: Sequence[Run]) -> list[list[Arm]]:
    """The arms scored on each sample of papers. Test papers come first, then the most arms."""
    finished = [run for run in runs if run.status == "finished"]
    samples = [_arms(group) for group in grouped(finished, _sample).values()]
    return sorted(samples, key=lambda x: (x[0].first.result.get("split") != "test", -len(x)))


def find_arm(name: str, arms: Sequence[Arm]) -> Arm | None:
    """The arm of this name, or else its first sweep point that has the study's own values."""

    def is_unchanged(run: Run) -> bool:
        base, *points = run.arm.split("@")
        paths = [point.partition("=")[0] for point in points]
        return base == name and all(run.shared.get(x) == run.settings.get(x) for x in paths)

    found = [arm for arm in arms if name in (arm.name, arm.first.arm)]
    found += [arm for arm in arms if arm.label == name or is_unchanged(arm.first)]
    return found[0] if found else None


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    """The items under each key, in the order in which they came."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of those that are not None, if there are any."""
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def material(run: Run) -> dict[str, Any]:
    """The settings and fingerprints that a run's summaries depend on."""
    facts = {name: run.inputs[name] for name in SHARED_INPUTS if name in run.inputs}
    for name, value in run.settings.items():
        meaning = fields.look_up(RunConfig, name) or fields.Setting()
        matters = meaning.changes in ("training", "decoding") and name != "quick_compile"
        # A fingerprint stands for every name of the same file.
        if matters and run.reads(name) and meaning.fingerprint not in run.inputs:
            facts[name] = value
    return facts | {"text_version": text_version(run.result)}


def departures(arms: Sequence[Arm]) -> dict[Arm, dict[str, Any]]:
    """For each arm, the settings in which it departs from most of the arms that read them."""
    facts = {arm: material(arm.first) for arm in arms}
    values = grouped((x for each in facts.values() for x in each.items()), lambda item: item[0])
    usual = {
        name: max(grouped(each, repr).values(), key=len)[0][1] for name, each in values.items()
    }
    return {arm: {k: x for k, x in each.items() if x != usual[k]} for arm, each in facts.items()}


def _sample(run: Run) -> Hashable:
    papers = tuple((paper["id"], paper["reference_digest"]) for paper in run.papers)
    return run.result.get("split"), run.inputs.get("scored documents"), papers


def _arms(runs: Sequence[Run]) -> list[Arm]:
    arms = []
    for name, namesakes in grouped(runs, lambda run: run.arm).items():
        display_name = namesakes[0].settings["display_name"]
        # A sweep's points share their arm's display name, and keep what follows the @.
        shown = display_name + "".join(name.partition("@")[1:]) if display_name else name
        for before, after, repeats in _repeats(namesakes):
            own, label = (repeats[0].marked(f"{before}{x}{after}") for x in (name, shown))
            arms.append(Arm(own, one_line(label), tuple(repeats)))
    labels = collections.Counter(arm.label for arm in arms)
    return [
        dataclasses.replace(x, label=one_line(f"{x} ({x.name})")) if labels[x.label] > 1 else x
        for x in arms
    ]


def _repeats(runs: list[Run], before: str = "") -> Iterator[tuple[str, str, list[Run]]]:
    """One arm's runs, parted into true repeats, with what to put before and after their name."""
    facts = {run: material(run) for run in runs}
    names = sorted({name for each in facts.values() for name in each})
    variants = grouped(runs, lambda run: repr([facts[run].get(x) for x in names]))
    if len(variants) == 1 and len({run.seed for run in runs}) == len(runs):
        yield before, "", runs
    elif len(folders := grouped(runs, lambda run: run.source)) > 1:
        for source, own in folders.items():
            yield from _repeats(own, f"{source}/")
    else:
        for own in variants.values():
            yield before, f" (seed {', '.join(str(run.seed) for run in own)})", own
