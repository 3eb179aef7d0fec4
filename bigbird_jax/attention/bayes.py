"""The Bayesian selector: Bayesian optimisation over blocks, where to evaluate is to attend.

The objective is f(i, j) = log mean_t sigmoid(lse_tj - z_t): the log of the share that query block
i would give key block j, beside its window and global blocks. docs/arms.md has the method.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from bigbird_jax.attention import gp
from bigbird_jax.attention.graph import best_blocks, listed
from bigbird_jax.attention.head import Head
from bigbird_jax.attention.mixers import Mixer, Partial, aft, merge, merge_along
from bigbird_jax.attention.priors import SMALLEST_SHARE, aft_prior, softmax_prior
from bigbird_jax.attention.selectors import per_cell

ACQUISITIONS = ("ucb", "ei", "thompson", "mean")

# Values with this name are kept for the backward pass, which therefore never selects again.
PICKS = "picks"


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

    def __post_init__(self) -> None:
        if self.acquisition not in ACQUISITIONS:
            raise ValueError(f"acquisition must be in {ACQUISITIONS}, not {self.acquisition!r}.")
        for name in ("rounds", "column_variance", "noise_variance"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")

    def acquire(self, mean_NxN: Array, variance_NxN: Array, best_Nx1: Array, key: Array) -> Array:
        """How much each cell is worth attending to, given the best value seen in its row."""
        deviation_NxN = jnp.sqrt(variance_NxN + 1e-12)
        if self.acquisition == "ucb":
            return mean_NxN + self.exploration * deviation_NxN
        if self.acquisition == "thompson":
            return mean_NxN + deviation_NxN * per_cell(jax.random.normal, key, len(mean_NxN))
        if self.acquisition == "ei":
            return jnp.log(deviation_NxN) + _log_improvement((mean_NxN - best_Nx1) / deviation_NxN)
        return mean_NxN


def attend_by_search(
    selector: BayesSelector, mixer: Mixer, head: Head
) -> tuple[Partial, Partial, Array]:
    """Attention of every row, attention of the global rows, and the picks."""
    graph, num_blocks = head.graph, len(head.mask)
    block_N = jnp.arange(num_blocks, dtype=jnp.int32)
    everything_MxN = jnp.tile(block_N, (len(graph.global_M), 1))
    fixed_cells = head.mix_cells(mixer, block_N, graph.fixed_NxM)
    global_cells = head.mix_cells(mixer, graph.global_M, everything_MxN)
    rows = merge_along(fixed_cells, axis=1)
    z_NxTxD = jax.lax.stop_gradient(rows).log_weight()

    def observe(f_NxN: Array, cells: Partial, rows_N: Array, columns_NxM: Array) -> Array:
        lse_NxMxTxD = jax.lax.stop_gradient(cells).log_weight()
        share_NxMxT = jax.nn.sigmoid(lse_NxMxTxD - z_NxTxD[rows_N, None]).mean(3)
        real_Nx1xT = head.mask[rows_N, None]
        share_NxM = (share_NxMxT * real_Nx1xT).sum(2) / jnp.maximum(real_Nx1xT.sum(2), 1)
        f_NxM = jnp.log(jnp.maximum(share_NxM, SMALLEST_SHARE))
        cell = f_NxN.at[rows_N[:, None], columns_NxM]
        return cell.set(f_NxM, mode="drop", wrap_negative_indices=False)

    f_NxN = jnp.full((num_blocks, num_blocks), jnp.nan, z_NxTxD.dtype)
    f_NxN = observe(f_NxN, fixed_cells, block_N, graph.fixed_NxM)
    f_NxN = observe(f_NxN, global_cells, graph.global_M, everything_MxN)

    # The diagonal and the global columns draw attention for reasons that no other cell shares.
    distance_NxN = abs(block_N[:, None] - block_N)
    modelled_NxN = graph.real_N[:, None] & graph.real_N & ~graph.is_global_N & (distance_NxN > 0)
    prior = aft_prior(head, z_NxTxD) if mixer is aft else softmax_prior(head)
    prior = jax.lax.stop_gradient(prior)
    features_FxNxN = jnp.stack([*prior.features_NxN, 1 / jnp.maximum(distance_NxN, 1)])
    features_FxNxN = _standardise(features_FxNxN, modelled_NxN)

    open_NxN = graph.open_NxN
    picks = []
    for turn, count in enumerate(_share_out(head.pattern.num_extra, selector.rounds)):
        seen_NxN = modelled_NxN & ~jnp.isnan(f_NxN)
        residual = gp.posterior(
            features_FxNxN,
            f_NxN - prior.mean_NxN,
            seen_NxN,
            selector.column_variance,
            selector.noise_variance,
        )
        worth_NxN = selector.acquire(
            prior.mean_NxN + residual.mean_NxN,
            residual.variance_NxN,
            f_NxN.max(1, keepdims=True, where=seen_NxN, initial=jnp.log(SMALLEST_SHARE)),
            jax.random.fold_in(head.key, turn),
        )
        picks_NxM = checkpoint_name(best_blocks(worth_NxN, open_NxN, count), PICKS)
        cells = head.mix_cells(mixer, block_N, picks_NxM)
        rows = merge(rows, merge_along(cells, axis=1))
        f_NxN = observe(f_NxN, cells, block_N, picks_NxM)
        open_NxN &= ~listed(picks_NxM, num_blocks)
        picks.append(picks_NxM)
    return rows, merge_along(global_cells, axis=1), jnp.concatenate(picks, axis=1)


def _share_out(total: int, rounds: int) -> list[int]:
    return [len(range(turn, total, rounds)) for turn in range(min(rounds, total))]


def _standardise(x_FxNxN: Array, where_NxN: Array) -> Array:
    def mean(x: Array) -> Array:
        return x.sum((1, 2), keepdims=True, where=where_NxN) / jnp.maximum(where_NxN.sum(), 1)

    centre_Fx1x1 = mean(x_FxNxN)
    x_FxNxN = jnp.where(where_NxN, x_FxNxN - centre_Fx1x1, 0)
    # The floor keeps a constant feature's rounding error from being blown up into a signal.
    spread_Fx1x1 = jnp.sqrt(mean(x_FxNxN**2)) + 1e-4 * abs(centre_Fx1x1) + 1e-6
    return jnp.nan_to_num(x_FxNxN / spread_Fx1x1)


def _log_improvement(z: Array) -> Array:
    """log E[max(z + N(0, 1), 0)], which still ranks cells where the expectation underflows."""
    normal = jax.scipy.stats.norm
    near, far = jnp.maximum(z, -5), jnp.minimum(z, -5)
    tail = normal.logpdf(far) - jnp.log(far**2 + 3 - 6 / (far**2 + 7))
    return jnp.where(z > -5, jnp.log(normal.pdf(near) + near * normal.cdf(near)), tail)
