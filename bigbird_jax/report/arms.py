"""Which runs are repeats of one another, and which were scored on the same papers."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from bigbird_jax.config import RunConfig
from bigbird_jax.config.fields import flatten, names_where
from bigbird_jax.report.runs import Run
from bigbird_jax.study.reuse import STANDS_FOR, text_version

T = TypeVar("T")
# None of these changes what a run writes. A fingerprint stands for each name of a file.
IMMATERIAL = (
    *names_where(RunConfig, "nothing"),
    *("quick_compile", "eval.timing_"),
    *(name for names in STANDS_FOR.values() for name in names),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Arm:
    """A row of the report: finished runs that differ only in their seed."""

    name: str
    runs: tuple[Run, ...]

    @property
    def first(self) -> Run:
        """The run with the lowest seed."""
        return self.runs[0]

    @property
    def has_model(self) -> bool:
        """Whether it has weights, as Lead-N and the other extractive rules do not."""
        return self.first.has_model

    @property
    def is_upper_bound(self) -> bool:
        """Whether it saw the references."""
        return self.first.is_upper_bound

    @property
    def is_fixed(self) -> bool:
        """Whether no seed can change its scores, so that its runs are copies and not repeats."""
        outputs = {
            tuple((x["prediction_digest"], x.get("loss")) for x in r.papers) for r in self.runs
        }
        is_rule = not self.has_model and self.first.settings.get("extract.method") != "random"
        return is_rule or (len(self.runs) > 1 and len(outputs) == 1)

    @property
    def paths(self) -> list[str]:
        """How its runs computed attention, where they say so."""
        return list(
            dict.fromkeys(filter(None, (r.result.get("attention_path") for r in self.runs)))
        )

    def scores(self, key: str) -> np.ndarray | None:
        """[seeds, papers], or None unless every prediction has a number under this key."""
        values = np.array([[x.get(key) for x in run.papers] for run in self.runs], float)
        return None if np.isnan(values).any() else values

    def mean(self, key: str) -> float | None:
        """The mean over the predictions that have a number under this key."""
        return mean(paper.get(key) for run in self.runs for paper in run.papers)

    def cost(self, key: str) -> float | None:
        """The mean over seeds of a figure in result.json."""
        return mean(run.result.get(key) for run in self.runs)


def arms_by_sample(runs: Sequence[Run]) -> list[list[Arm]]:
    """The arms scored on each sample of papers. Test papers come first, then the most arms."""
    finished = [run for run in runs if run.status == "finished"]
    samples = [_arms(group) for group in grouped(finished, _sample).values()]
    return sorted(samples, key=lambda x: (x[0].first.result.get("split") != "test", -len(x)))


def standing_for(name: str, arms: Sequence[Arm]) -> list[Arm]:
    """The arms of this name, or else its first sweep point that has the study's own values."""

    def is_unchanged(run: Run) -> bool:
        base, *points = run.arm.split("@")
        shared = flatten(run.request.get("shared", {}))
        paths = [point.partition("=")[0] for point in points]
        return base == name and all(x in shared and shared[x] == run.settings[x] for x in paths)

    named = [arm for arm in arms if arm.first.arm == name]
    return named or [arm for arm in arms if is_unchanged(arm.first)][:1]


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
    """The settings and fingerprints that a run's scores depend on."""
    facts = run.settings | run.request["inputs"] | run.request.get("earlier_inputs", {})
    facts["text_version"] = text_version(run.result)
    facts = {name: x for name, x in facts.items() if name not in run.traits.unread}
    return {name: x for name, x in facts.items() if not name.startswith(IMMATERIAL)}


def _sample(run: Run) -> Hashable:
    papers = tuple((paper["id"], paper["reference_digest"]) for paper in run.papers)
    return run.result.get("split"), run.request["inputs"].get("scored documents"), papers


def _arms(runs: Sequence[Run]) -> list[Arm]:
    arms = []
    for name, own in grouped(runs, lambda run: run.name).items():
        # A setting that only a newer version knows is no difference.
        shared = sorted(set.intersection(*(set(material(run)) for run in own)))
        recipes = {run: repr(list(map(material(run).get, shared))) for run in own}
        variants = grouped(own, recipes.get).values()
        for variant in variants:
            seeds = ", ".join(str(run.seed) for run in variant)
            arms.append(Arm(f"{name} (seed {seeds})" if len(variants) > 1 else name, (*variant,)))
    return arms
