"""The Bayesian selector: Bayesian optimisation over blocks, where to evaluate is to attend.

The objective is f(i, j) = log mean_t sigmoid(lse_tj - z_t): the log of the share that query block
i would give key block j, beside its window and global blocks. docs/bayesian-selector.md has the
method.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.backends.portable import set_rows
from bigbird_jax.attention.graph import per_cell
from bigbird_jax.attention.head import Head
from bigbird_jax.attention.mixers import block_mixer
from bigbird_jax.attention.mixers.priors import SMALLEST_SHARE
from bigbird_jax.attention.partial import Partial, Weight
from bigbird_jax.attention.selectors import gp
from bigbird_jax.attention.selectors.base import AttendingSelector, Selection
from bigbird_jax.attention.selectors.surrogate import Belief, Features, Observed, believe

ACQUISITIONS = ("ucb", "ei", "thompson", "mean")


@dataclasses.dataclass(frozen=True)
class BayesSelector(AttendingSelector):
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

    def attend_and_pick(self, head: Head) -> Selection:
        found = search(self, head)
        return Selection(found.picks_NxM, found.attended)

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
    attended: Partial | None
    """Each row's attention over all that it reads, if the back end computed it on the way."""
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
    backend, global_G = head.backend, graph.global_rows_G
    nearby = backend.observe(head, block_N, graph.fixed_NxM)
    fixed, attended = nearby.weight, nearby.attended
    across = backend.observe(head, global_G, None, fixed)

    # The diagonal and the global columns draw attention for reasons that no other cell shares.
    sides = [m for m in range(pattern.num_window) if m != pattern.num_window // 2]
    window_NxM = jnp.where(ordinary_N[:, None], graph.fixed_NxM[:, sides], -1)
    across_GxN = jnp.where(ordinary_N & (global_G[:, None] >= 0), block_N, -1)

    features = Features(block_mixer(head.mixer).prior(head, fixed))
    length = min(len(block_N), pattern.num_extra + selector.shortlist)
    shortlist_NxC = backend.best_blocks(features.prior.mean_NxN, graph.open_NxN, length)
    sample = features.at(block_N, jnp.concatenate([shortlist_NxC, window_NxM], axis=1))
    features = features.standardised(sample)
    candidates = features.at(block_N, shortlist_NxC)

    def observed(rows_R: Array, columns_RxM: Array, share_RxM: Array) -> Observed:
        return Observed(features.at(rows_R, columns_RxM), objective(share_RxM))

    seen = observed(block_N, window_NxM, nearby.share_RxM[:, sides])
    seen_across = observed(global_G, across_GxN, across.share_RxM)

    kernel = gp.Kernel(selector.weight_variance, selector.column_variance, selector.noise_variance)
    open_NxC, picks, beliefs = shortlist_NxC >= 0, [], []
    for turn, count in enumerate(share_out(pattern.num_extra, selector.rounds)):
        beliefs.append(believe(kernel, seen, seen_across))
        where_NxM, lowest = seen.cells.columns_RxM >= 0, jnp.log(SMALLEST_SHARE)
        best_Nx1 = seen.f_RxM.max(1, keepdims=True, where=where_NxM, initial=lowest)
        key = jax.random.fold_in(head.key, turn)
        worth_NxC = selector.acquire(*beliefs[-1].predict(candidates), best_Nx1, key, shortlist_NxC)
        places_NxM = backend.best_blocks(worth_NxC, open_NxC, count)
        open_NxC &= (places_NxM[:, :, None] != jnp.arange(length)).all(1)
        picks_NxM = jnp.where(places_NxM >= 0, shortlist_NxC[block_N[:, None], places_NxM], -1)
        picks.append(picks_NxM)

        picked = backend.observe(head, block_N, picks_NxM, fixed, attended)
        attended = picked.attended
        new = observed(block_N, picks_NxM, picked.share_RxM)
        seen = jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), seen, new)
    attended = jax.tree.map(lambda x, y: set_rows(x, global_G, y), attended, across.attended)
    return Search(jnp.concatenate(picks, axis=1), attended, fixed, shortlist_NxC, features, beliefs)


def objective(share: Array) -> Array:
    """f, from a block's share beside its row's window and global blocks."""
    return jnp.log(jnp.maximum(share, SMALLEST_SHARE))


def share_out(total: int, rounds: int) -> list[int]:
    """How many blocks each round picks."""
    return [len(range(turn, total, rounds)) for turn in range(min(rounds, total))]


def _log_improvement(z: Array) -> Array:
    """log E[max(z + N(0, 1), 0)], which still ranks cells where the expectation underflows."""
    normal = jax.scipy.stats.norm
    near, far = jnp.maximum(z, -5), jnp.minimum(z, -5)
    tail = normal.logpdf(far) - jnp.log(far**2 + 3 - 6 / (far**2 + 7))
    return jnp.where(z > -5, jnp.log(normal.pdf(near) + near * normal.cdf(near)), tail)
