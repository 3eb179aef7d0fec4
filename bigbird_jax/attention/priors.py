"""What the Bayesian selector expects of each cell (i, j) before it attends there."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.head import Head
from bigbird_jax.attention.mixers import EMPTY, stable_exp

# Shares too small to matter count as this, so that they do not dominate the regression.
SMALLEST_SHARE = 1e-13


class Prior(NamedTuple):
    """A prediction of the objective, up to a constant in each row, and the kernel's features."""

    mean_NxN: Array
    features_NxN: list[Array]


def softmax_prior(head: Head) -> Prior:
    """The mean of a cell's logits plus their standard deviation, from the blocks' moments."""
    q_NxD, k_NxD = head.mean(head.q), head.mean(head.k)
    count_N = jnp.maximum(head.mask.sum(1), 1)
    # What all keys share shifts a query's logits alike, and so moves no attention.
    k_centred_NxD = k_NxD - head.k.sum((0, 1)) / jnp.maximum(head.mask.sum(), 1)

    def covariance(x_NxTxD: Array, mean_NxD: Array) -> Array:
        x_NxTxD = jnp.where(head.mask[:, :, None], x_NxTxD - mean_NxD[:, None], 0)
        return jax.lax.collapse(x_NxTxD.swapaxes(1, 2) @ x_NxTxD, 1) / count_N[:, None]

    def outer(x_NxD: Array) -> Array:
        return jax.lax.collapse(x_NxD[:, :, None] * x_NxD[:, None, :], 1)

    q_covariance, k_covariance = covariance(head.q, q_NxD), covariance(head.k, k_NxD)
    terms_NxN = [
        outer(q_NxD) @ k_covariance.T,
        q_covariance @ outer(k_centred_NxD).T,
        q_covariance @ k_covariance.T,
    ]
    deviation_NxN = jnp.sqrt(jnp.maximum(sum(terms_NxN), 0))
    pooled_NxN = q_NxD @ k_centred_NxD.T + head.pooled_bias()
    mean_NxN = pooled_NxN + deviation_NxN + jnp.log(count_N)
    return Prior(mean_NxN, [pooled_NxN, *terms_NxN, deviation_NxN])


def aft_prior(head: Head, fixed_NxTxD: Array) -> Prior:
    """A block's share of AFT's normaliser, from its log-sum-exp of K and its mean bias.

    `fixed_NxTxD` is the log of the normaliser over each row's window and global blocks.
    """
    content_NxSxD, top_Nx1xD = stable_exp(head.k, head.mask[:, :, None], axis=1)
    block_NxD = jnp.maximum(jnp.log(content_NxSxD.sum(1)) + top_Nx1xD[:, 0], EMPTY)
    bias_NxN = head.pooled_bias()
    share_NxNxD = jax.nn.sigmoid(block_NxD + bias_NxN[:, :, None] - head.mean(fixed_NxTxD)[:, None])
    mean_NxN = jnp.log(jnp.maximum(share_NxNxD.mean(2), SMALLEST_SHARE))
    return Prior(mean_NxN, [mean_NxN, bias_NxN])
