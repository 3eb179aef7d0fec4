"""One head's true attention over every cell, beside what the Bayesian selector made of it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention import BayesSelector, Head, rows
from bigbird_jax.attention.partial import Partial, Weight
from bigbird_jax.attention.selectors import bayes


class Truth(NamedTuple):
    """R counts the selector's rounds."""

    open_NxN: Array
    ordinary_N: Array
    """The rows that pick: real, and not global."""
    mass_NxN: Array
    """The share of row i's full attention that block j holds."""
    f_NxN: Array
    """The selector's objective."""
    mean_RxNxN: Array
    """The posterior of f before each round."""
    deviation_RxNxN: Array
    """With the noise, since no smooth function fits f exactly."""
    shortlist_NxC: Array
    picks_NxM: Array


def truth(selector: BayesSelector, head: Head) -> Truth:
    """It takes quadratic time."""
    found, graph = bayes.search(selector, head), head.graph

    def measure(rows_N: Array, total: Partial, cells: Weight) -> tuple[Array, Array]:
        f_NxN = bayes.objective(rows.share(head, found.fixed, rows_N, total, cells))
        return rows.mass(head, rows_N, total, cells), f_NxN

    block_N = jnp.arange(len(head.mask))
    cells = found.features.at(block_N, head.everything(block_N))
    beliefs = jax.tree.map(lambda *x: jnp.stack(x), *found.beliefs)
    mean_RxNxN, variance_RxNxN = jax.vmap(lambda belief: belief.predict(cells))(beliefs)
    variance_RxNxN += beliefs.scale[:, None, None] * selector.noise_variance
    return Truth(
        graph.open_NxN,
        graph.real_N & ~graph.is_global_N,
        *rows.over_all_blocks(head, measure),
        mean_RxNxN,
        jnp.sqrt(variance_RxNxN),
        found.shortlist_NxC,
        found.picks_NxM,
    )


def token_weights(head: Head, sees_NxN: Array) -> Array:
    """[L, L]: the weight of each key for each query, as a mean over channels, for any mixer."""
    k_Sx1xD, v_Sx1xD = (x.reshape(-1, 1, x.shape[2]) for x in (head.k, head.v))

    def of_row(row: Array) -> Array:
        _, _, bias, real = head.gather(row[None], head.everything(row[None]))
        visible_S = real[0, 0] & sees_NxN[row].repeat(head.mask.shape[1])
        one_key_each = jax.vmap(head.mixer, (None, 0, 0, 0, 0))(
            head.q[row], k_Sx1xD, v_Sx1xD, bias[0].T[:, :, None], visible_S[:, None, None]
        )
        weight_SxT = jax.nn.softmax(one_key_each.log_weight(), axis=0).mean(2)
        return weight_SxT.T * head.mask[row, :, None]

    return jax.lax.collapse(jax.lax.map(of_row, jnp.arange(len(head.mask))), 0, 2)
