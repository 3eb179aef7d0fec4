"""Measures of how a row's attention is spread over its blocks."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.blocks import Blocks, Measure, T, queries_at_once, to_blocks
from bigbird_jax.attention.mixers import block_mixer
from bigbird_jax.attention.partial import Partial, Weight, times_exp

if TYPE_CHECKING:
    from bigbird_jax.attention.head import Head


def exactly(head: "Head", measure: Measure[T]) -> T:
    """The measure of every row over every block, in quadratic time."""
    block_N, mixer = jnp.arange(len(head.mask)), block_mixer(head.mixer)
    step = min(len(block_N), -(-queries_at_once() // head.mask.shape[1]))
    results = jax.lax.map(
        lambda rows: mixer.weigh(head, rows, None, measure)[1], to_blocks(block_N, step)
    )
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[: len(block_N)], results)


def mass(blocks: Blocks, rows_N: Array, total: Partial, cells: Weight) -> Array:
    """[N, M]: each block's share of the total weight, as a mean over tokens and channels."""
    scaled = times_exp(cells.denominator, cells.log_scale - total.log_scale[:, None])
    return token_mean(blocks, rows_N, scaled / jnp.where(scaled > 0, total.denominator[:, None], 1))


def share(
    blocks: Blocks, fixed: Weight | None, rows_N: Array, total: Partial, cells: Weight
) -> Array:
    """[N, M]: the mean of each block's weight over itself plus the `fixed` weight of its row.

    `fixed` has an entry for every row of the head. If it is None, the listed blocks' total serves.
    """
    others = total.weight() if fixed is None else [x[rows_N] for x in fixed]
    return token_mean(blocks, rows_N, cells.beside(Weight(*(x[:, None] for x in others))))


def token_mean(blocks: Blocks, rows_N: Array, x_NxMxTxD: Array) -> Array:
    """[N, M]: the mean over each row's real tokens, and over channels."""
    real_NxT = blocks.mask[rows_N].astype(x_NxMxTxD.dtype)
    # As a product, since XLA's CPU back end is slow at a weighted sum of this shape.
    sum_NxM = jnp.einsum("nmt,nt->nm", x_NxMxTxD.mean(3), real_NxT, precision="highest")
    return sum_NxM / jnp.maximum(real_NxT.sum(1, keepdims=True), 1)
