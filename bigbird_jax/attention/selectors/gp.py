"""A Gaussian process over the cells (i, j) of a block grid, solved in weight space.

    y_ij = x_ij . w + c_j + noise,   w ~ N(0, weight_variance I),   c_j ~ N(0, column_variance)

A cell lies in one column, so the c_j can be eliminated, and what is left has F unknowns. The cost
is linear in the cells observed.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# A GPU's default rounds float32 products to 10 bits, which can leave a Gram matrix indefinite.
EXACT = jax.lax.Precision.HIGHEST


@dataclasses.dataclass(frozen=True)
class Kernel:
    """k(a, b) = weight_variance x_a . x_b + column_variance [same column] + noise [same cell]."""

    weight_variance: float
    column_variance: float
    noise_variance: float


class Posterior(NamedTuple):
    """The weights given the observations, and each column's effect given the weights."""

    w_F: Array
    root_FxF: Array
    """The weights' covariance is root' root."""
    column_Nx_: Array
    """For each column: the slopes of its effect in w, its effect at w = 0, and its variance."""
    surprise: Array
    """y' K^-1 y. Over the degrees of freedom, it is the likeliest factor on all three variances."""

    def predict(self, x_RxMxF: Array, columns_RxM: Array) -> tuple[Array, Array]:
        """The mean and the variance of the noise-free function at these cells."""
        # With the few features first and the many cells last, XLA's loops are long enough to pay.
        column_FxC = self.column_Nx_.T[:, columns_RxM.ravel()]
        x_FxC = x_RxMxF.reshape(-1, len(self.w_F)).T - column_FxC[:-2]
        spread_FxC = jnp.matmul(self.root_FxF, x_FxC, precision=EXACT)
        mean_C = (x_FxC * self.w_F[:, None]).sum(0) + column_FxC[-2]
        variance_C = (spread_FxC**2).sum(0) + column_FxC[-1]
        return mean_C.reshape(columns_RxM.shape), variance_C.reshape(columns_RxM.shape)


def posterior(kernel: Kernel, xy_CxF: Array, column_C: Array, num_columns: int) -> Posterior:
    """Given C cells, each as its features followed by its y. A cell of column -1 is not seen."""
    xy_CxF = jnp.where(column_C[:, None] >= 0, xy_CxF, 0)
    with_count = jnp.pad(xy_CxF, ((0, 0), (0, 1)), constant_values=1)
    sums = jax.ops.segment_sum(with_count, column_C, num_columns)
    shrink_Nx1 = 1 / (sums[:, -1:] + kernel.noise_variance / kernel.column_variance)
    effect_NxF = sums[:, :-1] * shrink_Nx1
    gram = jnp.matmul(xy_CxF.T, xy_CxF, precision=EXACT)
    gram = (gram - jnp.matmul(sums[:, :-1].T, effect_NxF, precision=EXACT)) / kernel.noise_variance

    identity_FxF = jnp.eye(len(gram) - 1, dtype=gram.dtype)
    factor_FxF = jnp.linalg.cholesky(gram[:-1, :-1] + identity_FxF / kernel.weight_variance)
    root_FxF = jax.scipy.linalg.solve_triangular(factor_FxF, identity_FxF, lower=True)
    whitened_F = (root_FxF * gram[-1, :-1]).sum(1)
    return Posterior(
        (root_FxF * whitened_F[:, None]).sum(0),
        root_FxF,
        jnp.concatenate([effect_NxF, kernel.noise_variance * shrink_Nx1], axis=1),
        gram[-1, -1] - (whitened_F**2).sum(),
    )
