"""The Bayesian selector: Bayesian optimisation over blocks, where to evaluate is to attend.

The objective is f(i, j) = log mean_t sigmoid(lse_tj - z_t): the log of the share that query block
i would give key block j, beside its window and global blocks. docs/bayesian-selector.md has the
method.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention import gp, rows
from bigbird_jax.attention.graph import best_blocks
from bigbird_jax.attention.head import Head
from bigbird_jax.attention.mixers import Partial, Weight, merge
from bigbird_jax.attention.priors import SMALLEST_SHARE, prior_for
from bigbird_jax.attention.selectors import per_cell
from bigbird_jax.attention.surrogate import Belief, Features, Observed, believe

ACQUISITIONS = ("ucb", "ei", "thompson", "mean")


@dataclasses.dataclass(frozen=True)
class BayesSelector:
    """The settings of the Bayesian selector. `selector="bayes"` means these defaults."""

    rounds: int = 3
    """The extra blocks are shared out among the rounds, one or more to each."""
    acquisition: str = "ucb"
    exploration: float = 1.0
    """UCB's weight on the posterior deviation."""
    column_variance: float = 0.03
    noise_variance: float = 0.3
    weight_variance: float = 0.03
    shortlist: int = 24
    """A row picks among its best blocks under the prior: this many, beyond `num_extra`."""

    def __post_init__(self) -> None:
        if self.acquisition not in ACQUISITIONS:
            raise ValueError(f"acquisition must be in {ACQUISITIONS}, not {self.acquisition!r}.")
        for name in ("rounds", "column_variance", "noise_variance", "weight_variance", "shortlist"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")

    def acquire(
        self,
        mean_NxN: Array,
        variance_NxN: Array,
        best_Nx1: Array,
        key: Array,
        columns_NxM: Array | None = None,
    ) -> Array:
        """How much each cell, or each listed one, is worth, given the best value in its row."""
        deviation_NxN = jnp.sqrt(variance_NxN + 1e-12)
        if self.acquisition == "ucb":
            return mean_NxN + self.exploration * deviation_NxN
        if self.acquisition == "thompson":
            draws = per_cell(jax.random.normal, key, len(mean_NxN), columns_NxM)
            return mean_NxN + deviation_NxN * draws
        if self.acquisition == "ei":
            return jnp.log(deviation_NxN) + _log_improvement((mean_NxN - best_Nx1) / deviation_NxN)
        return mean_NxN


class Search(NamedTuple):
    """What a search found. Under jit, whatever goes unused is never computed."""

    picks_NxM: Array
    rows: Partial
    """Each row's attention over its window, the global blocks and its picks."""
    global_rows: Partial
    fixed: Weight
    """Each row's weight on its window and the global blocks."""
    shortlist_NxC: Array
    features: Features
    beliefs: list[Belief]
    """Before each round."""


def search(selector: BayesSelector, head: Head) -> Search:
    """Attends to the fixed blocks, and then picks and attends in turn."""
    graph, pattern = head.graph, head.pattern
    block_N = jnp.arange(len(head.mask), dtype=jnp.int32)
    ordinary_N = graph.real_N & ~graph.is_global_N
    attended, f_NxM = rows.weighed(
        head, block_N, graph.fixed_NxM, functools.partial(objective, head, None)
    )
    fixed = Weight(*attended[1:])
    f = functools.partial(objective, head, fixed)
    global_rows, f_MxN = rows.weighed(head, graph.global_M, None, f)

    # The diagonal and the global columns draw attention for reasons that no other cell shares.
    sides = [m for m in range(pattern.num_window) if m != pattern.num_window // 2]
    window_NxM = jnp.where(ordinary_N[:, None], graph.fixed_NxM[:, sides], -1)
    across_MxN = jnp.where(ordinary_N & (graph.global_M[:, None] >= 0), block_N, -1)

    features = Features(prior_for(head, attended))
    length = min(len(block_N), pattern.num_extra + selector.shortlist)
    shortlist_NxC = best_blocks(features.prior.mean_NxN, graph.open_NxN, length)
    sample = features.at(block_N, jnp.concatenate([shortlist_NxC, window_NxM], axis=1))
    features = features.standardised(sample)
    candidates = features.at(block_N, shortlist_NxC)

    def observe(rows_R: Array, columns_RxM: Array, f_RxM: Array) -> Observed:
        return Observed(features.at(rows_R, columns_RxM), f_RxM)

    seen = observe(block_N, window_NxM, f_NxM[:, sides])
    seen_across = observe(graph.global_M, across_MxN, f_MxN)

    kernel = gp.Kernel(selector.weight_variance, selector.column_variance, selector.noise_variance)
    open_NxC, picks, beliefs = shortlist_NxC >= 0, [], []
    for turn, count in enumerate(share_out(pattern.num_extra, selector.rounds)):
        beliefs.append(believe(kernel, seen, seen_across))
        where_NxM, lowest = seen.cells.columns_RxM >= 0, jnp.log(SMALLEST_SHARE)
        best_Nx1 = seen.f_RxM.max(1, keepdims=True, where=where_NxM, initial=lowest)
        key = jax.random.fold_in(head.key, turn)
        worth_NxC = selector.acquire(*beliefs[-1].predict(candidates), best_Nx1, key, shortlist_NxC)
        places_NxM = best_blocks(worth_NxC, open_NxC, count)
        open_NxC &= (places_NxM[:, :, None] != jnp.arange(length)).all(1)
        picks_NxM = jnp.where(places_NxM >= 0, shortlist_NxC[block_N[:, None], places_NxM], -1)
        picks.append(picks_NxM)

        part, f_NxM = rows.weighed(head, block_N, picks_NxM, f)
        attended = merge(attended, part)
        new = observe(block_N, picks_NxM, f_NxM)
        seen = jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), seen, new)
    return Search(
        jnp.concatenate(picks, axis=1),
        attended,
        global_rows,
        fixed,
        shortlist_NxC,
        features,
        beliefs,
    )


def objective(
    head: Head, fixed: Weight | None, rows_R: Array, listed: Partial, cells: Weight
) -> Array:
    """[R, M]: f at these cells. With `fixed` None, the listed blocks are the fixed ones."""
    z = listed[1:] if fixed is None else [x[rows_R] for x in fixed]
    share_RxMxTxD = cells.beside(Weight(*(x[:, None] for x in z)))
    return jnp.log(jnp.maximum(rows.token_mean(head, rows_R, share_RxMxTxD), SMALLEST_SHARE))


def share_out(total: int, rounds: int) -> list[int]:
    """How many blocks each round picks."""
    return [len(range(turn, total, rounds)) for turn in range(min(rounds, total))]


def _log_improvement(z: Array) -> Array:
    """log E[max(z + N(0, 1), 0)], which still ranks cells where the expectation underflows."""
    normal = jax.scipy.stats.norm
    near, far = jnp.maximum(z, -5), jnp.minimum(z, -5)
    tail = normal.logpdf(far) - jnp.log(far**2 + 3 - 6 / (far**2 + 7))
    return jnp.where(z > -5, jnp.log(normal.pdf(near) + near * normal.cdf(near)), tail)
