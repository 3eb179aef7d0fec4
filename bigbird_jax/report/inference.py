"""Intervals and tests for scores that vary with the paper and with the seed.

A paper is one observation, however many seeds summarized it: scores are averaged over seeds and
paired by paper. That tells these trained models apart. To tell *arms* apart, a second margin
allows for the luck of each training run, for which a whole run is one observation.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

ALPHA, POWER = 0.05, 0.8


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value, and half the width of its interval: infinite if the data allow no interval."""

    value: float
    margin: float


@dataclasses.dataclass(frozen=True)
class Effect(Estimate):
    """A difference between arms. Its `margin` allows for seeds too, if `counts_seeds`."""

    paper_margin: float
    """The margin for these trained models, over papers alone."""
    p: float | None
    """Of the paired t-test over papers, times the number of tests that it is corrected for."""
    size: float | None
    """Cohen's d_z: the difference over its standard deviation across papers."""
    detectable: float
    """The true difference that would exceed `margin` with a chance of about `POWER`."""
    counts_seeds: bool
    is_planned: bool = False

    @property
    def is_found(self) -> bool:
        """Whether the interval leaves out 0."""
        return abs(self.value) > self.margin

    @property
    def is_found_in_these_runs(self) -> bool:
        """Whether the interval over papers alone leaves out 0."""
        return abs(self.value) > self.paper_margin


def mean_interval(scores_SxP: np.ndarray) -> Estimate:
    """The mean, with a 95% t interval over papers. A paper whose score is NaN is left out."""
    value, error, freedom = _mean_and_error(scores_SxP.mean(0))
    return Estimate(value, critical_t(ALPHA, freedom) * error)


class Scores:
    """Each arm's [seeds, papers] on one metric, and comparisons among the arms.

    `fixed` has the arms that no seed can change. `seeds` has the rows of the arms in which a seed
    means the same training papers. Those are compared on the seeds that they share, if any, so
    that one's luck in its further seeds does not pass for a difference.
    """

    def __init__(
        self,
        of_arm: Mapping[Any, np.ndarray],
        fixed: Collection[Any] = (),
        seeds: Mapping[Any, Sequence[int]] | None = None,
    ) -> None:
        self.of_arm, self._seeds = of_arm, seeds or {}
        runs = {arm: np.nanmean(x_SxP, 1) for arm, x_SxP in of_arm.items() if arm not in fixed}
        own = {arm: float(x_S.var(ddof=1)) for arm, x_S in runs.items() if len(x_S) > 1}
        self.seed_freedom = sum(len(runs[arm]) - 1 for arm in own)
        pooled = sum(x * (len(runs[arm]) - 1) for arm, x in own.items()) / (self.seed_freedom or 1)
        # An arm with one seed borrows the pooled variance. One that is less steady keeps its own.
        self._run_variance = {arm: max(pooled, own.get(arm, 0)) for arm in runs}

    def contrast(self, weights: Mapping[Any, float], tests: int = 1) -> Effect:
        """A weighted sum of the arms' means, Bonferroni-corrected as one of so many tests."""
        scores = self._on_shared_seeds(weights)
        terms_AxP = np.array([x * scores[arm].mean(0) for arm, x in weights.items()])
        value, error, freedom = _mean_and_error(terms_AxP.sum(0))
        counts_seeds = bool(self.seed_freedom) or not weights.keys() & self._run_variance.keys()
        if math.isinf(error):
            return Effect(value, math.inf, math.inf, None, None, math.inf, counts_seeds)
        seed_variance = sum(
            x**2 * self._run_variance.get(arm, 0) / len(scores[arm]) for arm, x in weights.items()
        )
        seed_freedom = self.seed_freedom or 1
        paper_margin = critical_t(ALPHA / tests, freedom) * error
        seed_margin = critical_t(ALPHA / tests, seed_freedom) * math.sqrt(seed_variance)
        # Margins add in squares, each with its own degrees of freedom (Banerjee 1961).
        # Satterthwaite's single t is too narrow whenever a few seeds agree by chance.
        margin = math.hypot(paper_margin, seed_margin)
        # With few seeds the margin itself varies from study to study, which costs power too.
        margin_variance = (seed_margin**2 / margin) ** 2 / (2 * seed_freedom)
        spread = math.sqrt(error**2 + seed_variance + margin_variance)
        detectable = margin + critical_t(2 * (1 - POWER), freedom) * spread
        p = min(1.0, 2 * float(special.stdtr(freedom, -abs(value) / error)) * tests)
        size = value / (error * math.sqrt(freedom + 1))
        return Effect(value, margin, paper_margin, p, size, detectable, counts_seeds)

    def _on_shared_seeds(self, arms: Collection[Any]) -> dict[Any, np.ndarray]:
        scores = {arm: self.of_arm[arm] for arm in arms}
        seeds = {arm: self._seeds[arm] for arm in arms if arm in self._seeds}
        if seeds and (shared := set.intersection(*map(set, seeds.values()))):
            scores |= {arm: scores[arm][[x in shared for x in seeds[arm]]] for arm in seeds}
        return scores


def critical_t(alpha: float, freedom: int) -> float:
    """How many standard errors a two-sided interval reaches, if it may miss with chance alpha."""
    return -float(special.stdtrit(freedom, alpha / 2)) if freedom > 0 else math.inf


def _mean_and_error(values_P: np.ndarray) -> tuple[float, float, int]:
    """The mean, its standard error and the degrees of freedom, without the values that are NaN."""
    values_P = values_P[~np.isnan(values_P)]
    if not (count := len(values_P)):
        return math.nan, math.inf, 0
    # One paper shows no spread, and nor do papers that agree but for rounding.
    is_flat = np.ptp(values_P) <= 1e-12 * max(1.0, np.abs(values_P).max())
    error = math.inf if is_flat else float(values_P.std(ddof=1) / math.sqrt(count))
    return float(values_P.mean()), error, count - 1
