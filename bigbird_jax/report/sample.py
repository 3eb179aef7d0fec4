"""The arms that were scored on one sample of papers: their ranking, and their comparisons."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from bigbird_jax.config.schema import ReportConfig
from bigbird_jax.metrics import rouge
from bigbird_jax.report.arms import Arm, departures, find_arm, grouped
from bigbird_jax.report.inference import Effect, Scores, mean_interval
from bigbird_jax.report.runs import DEFAULTS
from bigbird_jax.report.speed import timings
from bigbird_jax.report.wording import counted, listed, one_line

# With no `report.baseline`, the arms are compared with these. The first that ran is the baseline.
USUAL_BASELINES = ("bigbird", "full")
PAPERS_SHOWN = 10
# A metric whose label is another heading of the ranked table is called "metric NAME".
HEADINGS = ("arm", "seeds", "finding", "seconds", "density", "loss")
FACTORS = ("attention.mixer", "attention.graph")


@dataclasses.dataclass(frozen=True)
class Metric:
    """A score that each paper has."""

    name: str
    label: str
    better: int
    """1 if more is better, and -1 if less is."""
    digits: int


LOSS = Metric("loss", "loss", -1, 3)
# For each metric, the effects by their row: an arm, or a title.
Effects = dict[Metric, dict[Any, Effect]]


class Sample:
    """Only the planned comparisons on the primary metric share one 5% chance of a false finding."""

    def __init__(self, arms: Sequence[Arm], plan: ReportConfig) -> None:
        self.split = arms[0].first.result.get("split", "scored")
        self.num_papers = len(arms[0].first.papers)
        self.title = counted(self.num_papers, f"{self.split} paper")
        if sources := sorted({run.source for arm in arms for run in arm.runs} - {""}):
            self.title += f" in {one_line(listed(sources))}"
        scores = {x: each for x in _metrics(arms) if (each := _scores(arms, x))}
        primary = plan.primary_metric.replace(":", ".").rpartition(".")[2]
        self.primary, *others = sorted(scores, key=lambda metric: metric.name != primary)
        self.has_planned_metric = self.primary.name == primary
        self.means = {
            metric: {arm: mean_interval(x) for arm, x in scores[metric].items()}
            for metric in (self.primary, *others)
        }

        same_tokens = max(grouped(scores.get(LOSS, ()), _tokens).values(), key=len, default=[])
        self.other_losses = [arm for arm in scores.get(LOSS, ()) if arm not in same_tokens]
        """The arms whose loss is over other tokens than the rest's, and is compared with none."""
        for arm in self.other_losses:
            del scores[LOSS][arm]
        fixed = [arm for arm in arms if arm.is_fixed]
        trained = [arm for arm in arms if arm.first.has_model and arm not in fixed]
        self.seeds = {arm: [run.seed for run in arm.runs] for arm in trained}
        self.scores = {metric: Scores(scores[metric], fixed, self.seeds) for metric in self.means}
        self.arms = sorted(arms, key=self._rank)
        """From the best down. Then come the upper bounds, and any that cannot be ranked."""
        self.means = {m: {a: x[a] for a in self.arms if a in x} for m, x in self.means.items()}

        ranked = [arm for arm in arms if arm in scores[self.primary]]
        usual = [x for name in USUAL_BASELINES if (x := find_arm(name, ranked))]
        chosen = find_arm(plan.baseline, ranked)
        self.baselines = [chosen] if chosen else usual or ranked[:1]
        self.baseline, self.names_baseline = self.baselines[0], bool(chosen or usual)
        pairs = {text: _pair(text, ranked) for text in plan.comparisons}
        self.unmade = [text for text, pair in pairs.items() if pair is None]
        self.planned = list({frozenset(x): x for x in pairs.values() if x}.values()) or [
            (arm, self.baseline) for arm in self.arms if arm in ranked and arm != self.baseline
        ]
        self.cells = _cells(arms)
        self.timings = timings(self.arms, self.baseline)

    @property
    def counts_seeds(self) -> bool:
        """Whether some arm was trained more than once, to show what a seed changes."""
        return self.scores[self.primary].seed_freedom > 0

    def difference(self, arm: Arm, other: Arm, metric: Metric) -> Effect | None:
        """The first arm's mean less the other's, if they are two arms that the metric compares."""
        scores = self.scores[metric]
        if arm == other or not {arm, other} <= scores.of_arm.keys():
            return None
        is_planned = metric == self.primary and {arm, other} in map(set, self.planned)
        effect = scores.contrast({arm: 1, other: -1}, len(self.planned) if is_planned else 1)
        return dataclasses.replace(effect, is_planned=is_planned)

    def planned_effects(self) -> Effects:
        """The comparisons that the study set out to make."""
        gaps = {f"{a} minus {b}": self.difference(a, b, self.primary) for a, b in self.planned}
        return {self.primary: {title: x for title, x in gaps.items() if x}}

    def against(self, baseline: Arm) -> Effects:
        """Each other arm less the baseline."""
        return {
            metric: {arm: x for arm in self.arms if (x := self.difference(arm, baseline, metric))}
            for metric in self.scores
        }

    def factors(self) -> Effects:
        """The main effects of mixer and graph, and their interaction."""
        contrasts = factor_contrasts(self.cells)
        return {
            metric: {
                title: scores.contrast(weights)
                for title, weights in contrasts.items()
                if weights.keys() <= scores.of_arm.keys()
            }
            for metric, scores in self.scores.items()
        }

    def tokens_read(self) -> dict[Arm, float]:
        """Each model's mean number of input tokens, if those differ by over 1%; or else nothing."""
        tokens = {arm: x for arm in self.arms if (x := arm.mean("input_tokens"))}
        return tokens if tokens and max(tokens.values()) > 1.01 * min(tokens.values()) else {}

    def examples(self) -> list[dict[Arm, dict[str, Any]]]:
        """For a few papers, drawn at random, the line of each arm's first seed that has texts."""
        arms = [arm for arm in self.arms if "prediction" in arm.first.papers[0]]
        places = np.random.RandomState(0).permutation(self.num_papers)[:PAPERS_SHOWN]
        return [{arm: arm.first.papers[place] for arm in arms} for place in places if arms]

    def _rank(self, arm: Arm) -> tuple[bool, bool, float]:
        if arm not in self.scores[self.primary].of_arm:
            return True, True, 0
        score = self.primary.better * self.means[self.primary][arm].value
        return False, arm.first.traits.is_upper_bound, -score


def factor_contrasts(cells: dict[tuple[str, str], Arm]) -> dict[str, dict[Arm, float]]:
    """The weights on arms of each effect, for each two mixers that ran on two graphs or more."""
    contrasts = {}
    for old, new in itertools.combinations(dict.fromkeys(mixer for mixer, _ in cells), 2):
        graphs = [graph for mixer, graph in cells if mixer == old and (new, graph) in cells]
        change, both = {new: 1.0, old: -1.0}, {new: 0.5, old: 0.5}
        effects = {}
        for first, second in itertools.combinations(graphs, 2):
            step, title = {second: 1.0, first: -1.0}, f"{second} vs {first}"
            effects[f"mixer: {new} vs {old}"] = change, dict.fromkeys(graphs, 1 / len(graphs))
            effects[f"graph: {title}, over {new} and {old}"] = both, step
            effects[f"interaction: {title}, {new} vs {old}"] = change, step
        for title, (of_mixer, of_graph) in effects.items():
            pairs = itertools.product(of_mixer, of_graph)
            contrasts[one_line(title)] = {cells[m, g]: of_mixer[m] * of_graph[g] for m, g in pairs}
    return dict(sorted(contrasts.items(), key=lambda item: not item[0].startswith("mixer")))


def _cells(arms: Sequence[Arm]) -> dict[tuple[str, str], Arm]:
    """For each mixer and graph, the arm whose other settings are the most usual. Defaults lead."""
    own = departures([arm for arm in arms if arm.first.has_graph])
    cells = grouped(own, lambda arm: tuple(arm.first.settings[name] for name in FACTORS))

    def place(cell: tuple[str, str]) -> list[tuple[bool, str]]:
        return [(x != DEFAULTS[name], x) for name, x in zip(FACTORS, cell, strict=True)]

    return {
        cell: min(cells[cell], key=lambda arm: len(own[arm].keys() - set(FACTORS)))
        for cell in sorted(cells, key=place)
    }


def _metrics(arms: Sequence[Arm]) -> list[Metric]:
    described = {name: x for arm in arms for run in arm.runs for name, x in run.metrics.items()}
    metrics: list[Metric] = []
    for name, (label, higher_is_better) in described.items():
        size = max(abs(arm.mean(name) or 0) for arm in arms) or 1
        digits = 1 if name in rouge.KINDS else max(1, 2 - math.floor(math.log10(size)))
        is_taken = label in (*HEADINGS, *(x.label for x in metrics))
        label = one_line(f"metric {name}" if is_taken else label)
        metrics.append(Metric(name, label, 1 if higher_is_better else -1, digits))
    return [*metrics, LOSS]


def _scores(arms: Sequence[Arm], metric: Metric) -> dict[Arm, np.ndarray]:
    """[seeds, papers] for each arm in which all the seeds have a score for some paper."""
    scores = {arm: arm.scores(metric.name) for arm in arms}
    return {arm: x_SxP for arm, x_SxP in scores.items() if not np.isnan(x_SxP.sum(0)).all()}


def _pair(comparison: str, arms: Sequence[Arm]) -> tuple[Arm, Arm] | None:
    first, second = (find_arm(name.strip(), arms) for name in comparison.partition(" vs ")[::2])
    return (first, second) if first and second and first != second else None


def _tokens(arm: Arm) -> Hashable:
    """Nats a token can be compared only under one tokenizer, and on the same tokens."""
    run = arm.first
    learned = run.inputs.get("training documents"), run.settings["model.architecture.vocab_size"]
    return run.inputs.get("pretrained files", learned), arm.scores("loss_tokens")[0].tobytes()
