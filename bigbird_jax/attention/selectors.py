"""Selectors that pick a head's extra blocks in one go."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention import rows
from bigbird_jax.attention.head import Head
from bigbird_jax.attention.mixers import aft
from bigbird_jax.attention.priors import prior_for

# Returns integer picks of shape [N, num_extra]. Picks that break the graph's rules are ignored.
Selector = Callable[[Head], Array]


def per_cell(
    draw: Callable[[Array], Array], key: Array, num_blocks: int, columns_NxM: Array | None = None
) -> Array:
    """Draws for all cells, or the listed ones, that depend only on (key, i, j), not on padding."""

    def cell(i: Array, j: Array) -> Array:
        return draw(jax.random.fold_in(key, (i << 16) + j.astype(jnp.uint32)))

    block_N = jnp.arange(num_blocks, dtype=jnp.uint32)
    columns_NxM = jnp.tile(block_N, (num_blocks, 1)) if columns_NxM is None else columns_NxM
    return jax.vmap(jax.vmap(cell, (None, 0)))(block_N, columns_NxM)


def none(head: Head) -> Array:
    """No extra blocks."""
    return jnp.full((len(head.mask), head.pattern.num_extra), -1)


def random(head: Head) -> Array:
    """BigBird's choice: uniform over the blocks that a row may pick."""
    return head.best(per_cell(jax.random.uniform, head.key, len(head.mask)))


def nearest(head: Head) -> Array:
    """A wider window."""
    block_N = jnp.arange(len(head.mask))
    return head.best(-abs(block_N[:, None] - block_N))


def pooled(head: Head) -> Array:
    """The best mean logit, as in MInference's block-sparse heads (Jiang et al. 2024)."""
    return head.best(head.mean(_queries(head)) @ head.mean(head.k).T + head.pooled_bias())


def quest(head: Head) -> Array:
    """The best bound on a logit from each channel's extreme keys (Tang et al. 2024).

    Quest picks for one query, so the bound is averaged over the block's queries.
    """
    q_NxTxD, real_NxSx1 = _queries(head), head.mask[:, :, None]
    # Padding takes the place of the block's first key, which changes no extreme.
    k_NxSxD = jnp.where(real_NxSx1, head.k, head.k[:, :1])
    bound_NxN = head.mean(jnp.maximum(q_NxTxD, 0)) @ k_NxSxD.max(1).T
    bound_NxN += head.mean(jnp.minimum(q_NxTxD, 0)) @ k_NxSxD.min(1).T
    return head.best(bound_NxN + head.pooled_bias())


def prior(head: Head) -> Array:
    """The Bayesian selector's prior, with no GP."""
    block_N = jnp.arange(len(head.mask))
    fixed = rows.partial(head, block_N, head.graph.fixed_NxM)
    return head.best(prior_for(head, fixed).at(block_N, head.everything(block_N))[0])


def oracle(head: Head) -> Array:
    """The blocks that truly hold the most attention. It takes quadratic time."""
    return head.best(rows.exactly(head, functools.partial(rows.mass, head)))


def _queries(head: Head) -> Array:
    """AFT's Q is a gate. Its logit, averaged over channels, is that of a constant query."""
    return jnp.full_like(head.q, 1 / head.q.shape[2]) if head.mixer is aft else head.q
