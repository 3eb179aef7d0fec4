"""Bayesian selection across a summary's tokens: a Kalman filter on the prior's error in each block.

    lse_tj = prior_tj + e_tj + c_t + noise,        e_tj = fade * e_(t-1)j + drift

lse_tj is token t's log-sum-exp over block j, which is seen if the block is read. What all blocks
share, c_t, moves no attention, and is estimated as the mean over the blocks that were read.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Errors(NamedTuple):
    """One beam's posterior of e in each block of one head, and the prior of the token in hand."""

    mean_N: Array
    variance_N: Array
    prior_N: Array

    @classmethod
    def unknown(cls, num_blocks: int, fade: float, drift_variance: float) -> "Errors":
        """Before any block is read, e has the variance that drift and fading settle at."""
        zero_N = jnp.zeros(num_blocks, jnp.float32)
        return cls(zero_N, zero_N + drift_variance / (1 - fade**2), zero_N)

    def a_token_later(self, prior_N: Array, fade: float, drift_variance: float) -> "Errors":
        """The filter's prediction."""
        return Errors(fade * self.mean_N, fade**2 * self.variance_N + drift_variance, prior_N)

    def given(self, blocks_M: Array, lse_M: Array, noise_variance: float) -> "Errors":
        """The filter's update, from the blocks that were read. -1 is no block."""
        is_block_MxN = blocks_M[:, None] == jnp.arange(len(self.mean_N))
        is_read_N = is_block_MxN.any(0)
        lse_N = jnp.where(is_block_MxN, lse_M[:, None], 0).sum(0)
        surprise_N = jnp.where(is_read_N, lse_N - self.prior_N - self.mean_N, 0)
        surprise_N -= surprise_N.sum() / jnp.maximum(is_read_N.sum(), 1)
        gain_N = is_read_N * self.variance_N / (self.variance_N + noise_variance)
        return Errors(
            self.mean_N + gain_N * surprise_N, (1 - gain_N) * self.variance_N, self.prior_N
        )
