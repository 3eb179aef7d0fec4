"""Intervals and tests for scores that vary with the paper and with the seed.

A paper is one observation, however many seeds summarized it: scores are averaged over seeds and
paired by paper. That tells these trained models apart. To tell *arms* apart, a second margin
allows for the luck of each training run, for which a whole run is one observation.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy import special, stats

ALPHA, POWER = 0.05, 0.8


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value, and half the width of its interval: infinite if the data allow no interval."""

    value: float
    margin: float

    @property
    def low(self) -> float:
        """The interval's lower end."""
        return self.value - self.margin

    @property
    def high(self) -> float:
        """The interval's upper end."""
        return self.value + self.margin


@dataclasses.dataclass(frozen=True)
class Effect(Estimate):
    """A difference between arms. Its `margin` allows for seeds too, if `counts_seeds`."""

    paper_margin: float
    """The margin for these trained models, over papers alone."""
    p: float | None
    """Of the paired t-test over papers, times the number of tests in the family."""
    size: float | None
    """Cohen's d_z: the difference over its standard deviation across papers."""
    detectable: float
    """The true difference that would exceed `margin` with a chance of about `POWER`."""
    counts_seeds: bool

    @property
    def is_found(self) -> bool:
        """Whether the interval leaves out 0."""
        return abs(self.value) > self.margin

    @property
    def is_found_in_these_runs(self) -> bool:
        """Whether the interval over papers alone leaves out 0."""
        return abs(self.value) > self.paper_margin


def mean_interval(scores_SxP: np.ndarray, intervals: int) -> Estimate:
    """The mean, with a t interval over papers, Bonferroni-corrected for so many intervals."""
    scores_P = scores_SxP.mean(0)
    error = _standard_error(scores_P)
    return Estimate(float(scores_P.mean()), _t(ALPHA / intervals, len(scores_P) - 1) * error)


class Family:
    """Comparisons on one measure, which together err with probability `alpha` at most.

    It covers every pair of arms, since a leader is named after looking, and `further` contrasts.
    `fixed` names the arms that no seed can change. `seeds` names the rows of the arms in which a
    seed means the same training papers. Those are compared on the seeds that they share, if any,
    so that one's luck in its further seeds does not pass for a difference.
    """

    def __init__(
        self,
        scores: Mapping[str, np.ndarray],
        fixed: Collection[str] = (),
        alpha: float = ALPHA,
        further: int = 0,
        seeds: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.scores, self._alpha = scores, alpha
        self._seeds = seeds or {}
        self._tests = math.comb(len(scores), 2) + further
        runs = {name: x_SxP.mean(1) for name, x_SxP in scores.items() if name not in fixed}
        own = {name: float(x_S.var(ddof=1)) for name, x_S in runs.items() if len(x_S) > 1}
        self.seed_freedom = sum(len(runs[name]) - 1 for name in own)
        pooled = sum(x * (len(runs[name]) - 1) for name, x in own.items()) / (
            self.seed_freedom or 1
        )
        # An arm with one seed borrows the pooled variance. One that is less steady keeps its own.
        self._run_variance = {name: max(pooled, own.get(name, 0)) for name in runs}

    def difference(self, arm: str, other: str) -> Effect:
        """The first arm's mean, less the other's."""
        return self.contrast({arm: 1, other: -1})

    def contrast(self, weights: Mapping[str, float]) -> Effect:
        """A weighted sum of the arms' means, with weights that sum to 0."""
        scores = self._on_shared_seeds(weights)
        variance = {name: self._run_variance.get(name, 0) / len(x) for name, x in scores.items()}
        terms_AxP = np.array([x * scores[name].mean(0) for name, x in weights.items()])
        sums_P, freedom = terms_AxP.sum(0), terms_AxP.shape[1] - 1
        value, error = float(sums_P.mean()), _standard_error(sums_P)
        counts_seeds = bool(self.seed_freedom) or not weights.keys() & self._run_variance.keys()
        if math.isinf(error):
            return Effect(value, math.inf, math.inf, None, None, math.inf, counts_seeds)
        level = self._alpha / self._tests
        paper_margin = _t(level, freedom) * error
        # Margins add in squares, each with its own degrees of freedom (Banerjee 1961).
        # Satterthwaite's single t is too narrow whenever a few seeds agree by chance.
        seed_margin = self._seed_margin(weights, variance)
        margin = math.hypot(paper_margin, seed_margin)
        by_seed = sum(x**2 * variance[name] for name, x in weights.items())
        # With few seeds the margin itself varies from study to study, which costs power too.
        by_margin = (seed_margin**2 / margin) ** 2 / (2 * self.seed_freedom or 1)
        spread = math.sqrt(error**2 + by_seed + by_margin)
        detectable = margin + _t(2 * (1 - POWER), freedom) * spread
        p = min(1.0, 2 * float(special.stdtr(freedom, -abs(value) / error)) * ALPHA / level)
        size = value / (error * math.sqrt(freedom + 1))
        return Effect(value, margin, paper_margin, p, size, detectable, counts_seeds)

    def _on_shared_seeds(self, names: Collection[str]) -> dict[str, np.ndarray]:
        scores = {name: self.scores[name] for name in names}
        seeds = {name: self._seeds[name] for name in names if name in self._seeds}
        if seeds and (shared := set.intersection(*map(set, seeds.values()))):
            scores |= {name: scores[name][[x in shared for x in seeds[name]]] for name in seeds}
        return scores

    def _seed_margin(self, weights: Mapping[str, float], variance: Mapping[str, float]) -> float:
        """Tukey and Kramer's bound on every pair, which bounds any contrast: a sum of pairs."""
        if not self.seed_freedom:
            return 0.0
        plus = {name: x for name, x in weights.items() if x > 0}
        minus = {name: -x for name, x in weights.items() if x < 0}
        errors = sum(
            plus[a] * minus[b] * math.sqrt(variance[a] + variance[b])
            for a, b in itertools.product(plus, minus)
        )
        critical = _tukey(self._alpha, len(self.scores), self.seed_freedom)
        return critical * errors / sum(plus.values())


def _standard_error(values_P: np.ndarray) -> float:
    """Infinite for one paper, or for papers that agree but for rounding: no spread is known."""
    if np.ptp(values_P) <= 1e-12 * max(1.0, np.abs(values_P).max()):
        return math.inf
    return float(values_P.std(ddof=1) / math.sqrt(len(values_P)))


@functools.cache
def _t(alpha: float, freedom: int) -> float:
    return float(stats.t.isf(alpha / 2, freedom)) if freedom else math.inf


@functools.cache
def _tukey(alpha: float, arms: int, freedom: int) -> float:
    if arms == 2:
        return _t(alpha, freedom)
    return float(stats.studentized_range.isf(alpha, arms, freedom)) / math.sqrt(2)
