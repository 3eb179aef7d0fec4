"""What the Bayesian selector believes of the objective: a prior, and a GP on what that misses."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.mixers.priors import Prior
from bigbird_jax.attention.selectors import gp


class Cells(NamedTuple):
    """Some cells of R rows. The column is -1 where there is no cell."""

    columns_RxM: Array
    prior_RxM: Array
    x_RxMxF: Array


class Observed(NamedTuple):
    """Cells whose objective is known."""

    cells: Cells
    f_RxM: Array

    def centred(self) -> tuple[Array, Array, Array]:
        """The features and the prior's error, less their row's mean; that mean; and its count."""
        seen_RxMx1 = self.cells.columns_RxM[:, :, None] >= 0
        error_RxMx1 = (self.f_RxM - self.cells.prior_RxM)[:, :, None]
        xy = jnp.where(seen_RxMx1, jnp.concatenate([self.cells.x_RxMxF, error_RxMx1], axis=2), 0)
        count_Rx1 = seen_RxMx1.sum(1, dtype=xy.dtype)
        mean_Rx1xF = (xy.sum(1) / jnp.maximum(count_Rx1, 1))[:, None]
        return xy - mean_Rx1xF, mean_Rx1xF, count_Rx1


@dataclasses.dataclass(frozen=True)
class Features:
    """The kernel's inputs at any cell: the prior's terms, and where the cell lies."""

    prior: Prior
    centre_F: Array | float = 0.0
    spread_F: Array | float = 1.0

    def at(self, rows_R: Array, columns_RxM: Array) -> Cells:
        """The listed cells."""
        mean_RxM, terms = self.prior.at(rows_R, columns_RxM)
        offset_RxMx2 = (columns_RxM - rows_R[:, None])[:, :, None] * jnp.array([-1, 1])
        # A neighbour's weight is mostly at the shared edge, and says little of other cells.
        places = [(offset_RxMx2 > 0) / jnp.maximum(offset_RxMx2, 1), offset_RxMx2 == 1]
        x_RxMxF = jnp.concatenate([jnp.stack(terms, axis=2), *places], axis=2, dtype=mean_RxM.dtype)
        x_RxMxF = jnp.nan_to_num((x_RxMxF - self.centre_F) / self.spread_F)
        return Cells(columns_RxM, mean_RxM, x_RxMxF)

    def standardised(self, sample: Cells) -> Self:
        """The features with mean 0 and variance 1 over the sample."""
        where_RxMx1 = sample.columns_RxM[:, :, None] >= 0

        def mean(x: Array) -> Array:
            return jnp.where(where_RxMx1, x, 0).sum((0, 1)) / jnp.maximum(where_RxMx1.sum(), 1)

        centre_F = mean(sample.x_RxMxF)
        # The floor keeps a constant feature's rounding error from being blown up into a signal.
        spread_F = jnp.sqrt(mean((sample.x_RxMxF - centre_F) ** 2)) + 1e-4 * abs(centre_F) + 1e-6
        return dataclasses.replace(self, centre_F=centre_F, spread_F=spread_F)


class Belief(NamedTuple):
    """The posterior of the objective in the ordinary rows."""

    posterior: gp.Posterior
    row_mean_Nx1xF: Array
    row_variance_Nx1: Array
    """Of a row's offset, which its few observed cells give."""
    scale: Array
    """The factor on the kernel's variances that maximises this head's marginal likelihood."""

    def predict(self, cells: Cells) -> tuple[Array, Array]:
        """The mean at these cells, and its variance. The objective's own has the noise besides."""
        x_NxMxF = cells.x_RxMxF - self.row_mean_Nx1xF[:, :, :-1]
        mean_NxM, variance_NxM = self.posterior.predict(x_NxMxF, cells.columns_RxM)
        mean_NxM += cells.prior_RxM + self.row_mean_Nx1xF[:, :, -1]
        return mean_NxM, self.scale * (variance_NxM + self.row_variance_Nx1)


def believe(kernel: gp.Kernel, ordinary: Observed, global_rows: Observed) -> Belief:
    """The GP of what the prior misses, with each row centred on its observed cells."""
    groups = ordinary, global_rows
    xy, means, counts = zip(*(group.centred() for group in groups), strict=True)
    columns = [group.cells.columns_RxM for group in groups]
    posterior = gp.posterior(kernel, _flat(xy), _flat(columns), len(means[0]))
    freedom = jnp.maximum(jnp.concatenate(counts) - 1, 0).sum()
    # One more observation of the expected size keeps the scale above 0.
    scale = (jnp.maximum(posterior.surprise, 0) + 1) / (freedom + 1)
    return Belief(posterior, means[0], kernel.noise_variance / jnp.maximum(counts[0], 1), scale)


def _flat(groups: Sequence[Array]) -> Array:
    return jnp.concatenate([x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for x in groups])
