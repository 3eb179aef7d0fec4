"""A Gaussian process over the cells (i, j) of a block grid, solved in weight space.

    y_ij = a_i + x_ij . w + c_j + noise,   w ~ N(0, I),   c_j ~ N(0, column_variance)

The row offsets a_i have a flat prior, which comes to the same as centring each row on its
observed cells. The system has F + N unknowns however many cells are observed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Posterior(NamedTuple):
    """Of the noise-free function. A row with no observation is taken to have offset 0."""

    mean_NxN: Array
    variance_NxN: Array


def posterior(
    x_FxNxN: Array, y_NxN: Array, seen_NxN: Array, column_variance: float, noise_variance: float
) -> Posterior:
    """The posterior at every cell, given y at the cells that are `seen`."""
    num_features, num_blocks, _ = x_FxNxN.shape
    y_NxN = jnp.where(seen_NxN, y_NxN, 0)
    seen_NxN = seen_NxN.astype(y_NxN.dtype)
    count_Nx1 = jnp.maximum(seen_NxN.sum(1, keepdims=True), 1)
    # Centred, the one-hot feature of column j is e_j - share_i in row i.
    share_NxN = seen_NxN / count_Nx1
    offset_Nx1 = (share_NxN * y_NxN).sum(1, keepdims=True)
    y_NxN = seen_NxN * (y_NxN - offset_Nx1)
    x_FxNxN = x_FxNxN - (share_NxN * x_FxNxN).sum(2, keepdims=True)

    seen_x_FxNxN = seen_NxN * x_FxNxN
    cross_FxN = seen_x_FxNxN.sum(1)
    gram = jnp.block(
        [
            [jnp.einsum("fij,gij->fg", seen_x_FxNxN, x_FxNxN), cross_FxN],
            [cross_FxN.T, jnp.diag(seen_NxN.sum(0)) - seen_NxN.T @ share_NxN],
        ]
    )
    prior_precision = jnp.array([1] * num_features + [1 / column_variance] * num_blocks)
    factor = jax.scipy.linalg.cho_factor(gram / noise_variance + jnp.diag(prior_precision))
    covariance = jax.scipy.linalg.cho_solve(factor, jnp.eye(len(gram), dtype=gram.dtype))
    evidence = jnp.concatenate([jnp.einsum("fij,ij->f", x_FxNxN, y_NxN), y_NxN.sum(0)])
    w_F, c_N = jnp.split(covariance @ evidence / noise_variance, [num_features])

    mean_NxN = offset_Nx1 + jnp.einsum("f,fij->ij", w_F, x_FxNxN) + c_N - (share_NxN @ c_N)[:, None]

    ww_FxF = covariance[:num_features, :num_features]
    wc_FxN = covariance[:num_features, num_features:]
    cc_NxN = covariance[num_features:, num_features:]
    wc_FxNxN = wc_FxN[:, None, :] - (wc_FxN @ share_NxN.T)[:, :, None]
    shared_NxN = share_NxN @ cc_NxN
    variance_NxN = (
        (x_FxNxN * (jnp.einsum("fg,gij->fij", ww_FxF, x_FxNxN) + 2 * wc_FxNxN)).sum(0)
        + jnp.diag(cc_NxN)
        - 2 * shared_NxN
        + (shared_NxN * share_NxN).sum(1, keepdims=True)
        + noise_variance / count_Nx1
    )
    return Posterior(mean_NxN, jnp.maximum(variance_NxN, 0))
