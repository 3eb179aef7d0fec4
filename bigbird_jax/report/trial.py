"""The quality of the arms that were scored on one sample of papers."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence

from bigbird_jax.report.arms import Arm, grouped, standing_for
from bigbird_jax.report.inference import ALPHA, Effect, Estimate, Family, mean_interval
from bigbird_jax.report.runs import DESIGN


@dataclasses.dataclass(frozen=True)
class Measure:
    """A score that each paper has."""

    key: str
    title: str
    digits: int
    better: int = 1
    """1 if more is better, and -1 if less is."""


MEASURES = ROUGE_1, ROUGE_2, ROUGE_L, ROUGE_LSUM, LOSS = (
    Measure("rouge1", "ROUGE-1", 1),
    Measure("rouge2", "ROUGE-2", 1),
    Measure("rougeL", "ROUGE-L", 1),
    Measure("rougeLsum", "ROUGE-Lsum", 1),
    Measure("loss", "loss", 3, better=-1),
)
BASELINES = ("bigbird", "full")
GRAPHS = {"dense": "dense", "random": "random blocks", "bayes": "Bayesian blocks"}


class Trial:
    """Means, and comparisons that share one 5% chance of a false finding among all measures."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        self.arms = list(arms)
        self.contenders = [x.name for x in arms if not x.is_upper_bound] or [x.name for x in arms]
        """The arms that may be called the best."""
        self.split = arms[0].first.result.get("split", "scored")
        self.num_papers = len(arms[0].first.papers)
        scores = {
            measure: {arm.name: x for arm in arms if (x := arm.scores(measure.key)) is not None}
            for measure in MEASURES
        }
        scores = {measure: each for measure, each in scores.items() if each}
        count = sum(map(len, scores.values()))
        self.means: dict[Measure, dict[str, Estimate]] = {
            measure: {name: mean_interval(x, count) for name, x in each.items()}
            for measure, each in scores.items()
        }
        self.other_losses: list[str] = []
        """The arms whose loss is over other tokens than the rest's, and is compared with none."""
        if LOSS in scores:
            units = grouped((arm for arm in arms if arm.name in scores[LOSS]), _unit_of_loss)
            usual = max(units.values(), key=len)
            self.other_losses = [x for x in scores[LOSS] if x not in [arm.name for arm in usual]]
            scores[LOSS] = {arm.name: scores[LOSS][arm.name] for arm in usual}

        self.cells = _cells(arms)
        self.contrasts = factor_contrasts(self.cells)
        fixed = [arm.name for arm in arms if arm.is_fixed]
        self.seeds = {
            arm.name: [run.seed for run in arm.runs]
            for arm in arms
            if arm.has_model and arm.name not in fixed
        }
        """Those of the trained arms."""
        further = len(self.contrasts)
        tests = {measure: math.comb(len(each), 2) + further for measure, each in scores.items()}
        self.tests = sum(tests.values())
        alphas = {measure: ALPHA * count / (self.tests or 1) for measure, count in tests.items()}
        self.families = {
            measure: Family(each, fixed, alphas[measure], further, self.seeds)
            for measure, each in scores.items()
        }
        named = [arm.name for name in BASELINES for arm in standing_for(name, arms)]
        self.baselines = (named or [arms[0].name]) if len(arms) > 1 else []

    @property
    def title(self) -> str:
        """Such as "110 test papers"."""
        return f"{self.num_papers} {self.split} paper{'s' * (self.num_papers > 1)}"

    @property
    def counts_seeds(self) -> bool:
        """Whether some arm was trained more than once, to show what a seed changes."""
        return self.families[ROUGE_1].seed_freedom > 0

    def against(self, baseline: str, measure: Measure) -> dict[str, Effect]:
        """Each other arm, less the baseline."""
        family = self.families.get(measure)
        if family is None or baseline not in family.scores:
            return {}
        return {x: family.difference(x, baseline) for x in family.scores if x != baseline}

    def leader(self, measure: Measure) -> str:
        """The contender with the best mean."""
        means = self.means[measure]
        return max(
            self.families[measure].scores,
            key=lambda x: (x in self.contenders, measure.better * means[x].value),
        )

    def factors(self, measure: Measure) -> dict[str, Effect]:
        """The main effects of mixer and graph, and their interaction."""
        family = self.families.get(measure)
        return {
            title: family.contrast(weights)
            for title, weights in self.contrasts.items()
            if family and weights.keys() <= family.scores.keys()
        }


def factor_contrasts(cells: Mapping[tuple[str, str], str]) -> dict[str, dict[str, float]]:
    """The weights on arms of each effect, over the graphs that were run with both mixers."""
    graphs = [x for x in GRAPHS if ("softmax", x) in cells and ("aft", x) in cells]
    if len(graphs) < 2:
        return {}

    def weights(of_mixers: dict[str, float], of_graphs: dict[str, float]) -> dict[str, float]:
        return {cells[m, g]: x * y for m, x in of_mixers.items() for g, y in of_graphs.items()}

    aft, both = {"aft": 1.0, "softmax": -1.0}, {"aft": 0.5, "softmax": 0.5}
    steps = {
        f"{GRAPHS[b]} vs {GRAPHS[a]}": {b: 1.0, a: -1.0}
        for a, b in itertools.combinations(graphs, 2)
    }
    return {
        "mixer: AFT vs softmax": weights(aft, dict.fromkeys(graphs, 1 / len(graphs))),
        **{f"graph: {title}": weights(both, step) for title, step in steps.items()},
        **{f"interaction: {title}": weights(aft, step) for title, step in steps.items()},
    }


def _cells(arms: Sequence[Arm]) -> dict[tuple[str, str], str]:
    """Those of the six arms that are what their names say."""
    settings = {arm.name: arm.first.settings for arm in arms}
    return {
        cell: name
        for cell, name in DESIGN.items()
        if cell == tuple(settings.get(name, {}).get(f"attention.{x}") for x in ("mixer", "graph"))
    }


def _unit_of_loss(arm: Arm) -> Hashable:
    """Nats a token can be compared only under one tokenizer, and on the same tokens."""
    run, inputs = arm.first, arm.first.request["inputs"]
    learned = inputs.get("training documents"), run.settings.get("model.architecture.vocab_size")
    return inputs.get("pretrained files", learned), tuple(x.get("loss_tokens") for x in run.papers)
