"""Measures of how a row's attention is spread over its blocks."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.blocks import Blocks, Measure, T, queries_at_once, to_blocks
from bigbird_jax.attention.graph import listed
from bigbird_jax.attention.mixers import block_mixer
from bigbird_jax.attention.partial import Partial, Weight, times_exp

if TYPE_CHECKING:
    from bigbird_jax.attention.head import Head


def over_all_blocks(head: "Head", measure: Measure[T]) -> T:
    """The measure of every row over every block, in quadratic time."""
    block_N, mixer = jnp.arange(len(head.mask)), block_mixer(head.mixer)
    step = min(len(block_N), -(-queries_at_once() // head.mask.shape[1]))
    results = jax.lax.map(
        lambda rows: mixer.weigh(head, rows, None, measure)[1], to_blocks(block_N, step)
    )
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[: len(block_N)], results)


def picked_mass(head: "Head", picks_NxM: Array, most_rows: int = 16) -> tuple[Array, Array, Array]:
    """Sums over a few evenly spaced rows that pick: the share of full attention in their picks,
    the share in the best picks that they could have made, and the number of those rows.
    """
    count, graph = len(head.mask), head.graph
    num_real, num_rows = graph.real_N.sum(), min(most_rows, count)
    rows_R = jnp.arange(num_rows) * jnp.maximum(num_real, num_rows) // num_rows
    _, mass_RxN = block_mixer(head.mixer).weigh(head, rows_R, None, functools.partial(mass, head))
    mass_RxN = jnp.where(graph.open_NxN[rows_R], mass_RxN, 0)
    best_RxM, _ = jax.lax.top_k(mass_RxN, min(picks_NxM.shape[1], count))
    picked = (mass_RxN * listed(picks_NxM[rows_R], count)).sum()
    return picked, best_RxM.sum(), (graph.real_N & ~graph.is_global_N)[rows_R].sum()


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
    return token_mean(blocks, rows_N, cells.share_against(Weight(*(x[:, None] for x in others))))


def token_mean(blocks: Blocks, rows_N: Array, x_NxMxTxD: Array) -> Array:
    """[N, M]: the mean over each row's real tokens, and over channels."""
    real_NxT = blocks.mask[rows_N].astype(x_NxMxTxD.dtype)
    # As a product, since XLA's CPU back end is slow at a weighted sum of this shape.
    sum_NxM = jnp.einsum("nmt,nt->nm", x_NxMxTxD.mean(3), real_NxT, precision="highest")
    return sum_NxM / jnp.maximum(real_NxT.sum(1, keepdims=True), 1)


# The name that it was released under.
exactly = over_all_blocks
