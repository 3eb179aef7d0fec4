"""Attention of some of a head's query blocks, each over its listed blocks or over all of them.

Any mixer can go through `Blocks.mix_rows` and `Blocks.weigh_cells`. Ours have quicker ways.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention import aft_blocks
from bigbird_jax.attention.head import Head, Measure, T, queries_at_once, to_blocks
from bigbird_jax.attention.kernel import softmax_attention
from bigbird_jax.attention.mixers import EMPTY, Partial, Weight, aft, softmax
from bigbird_jax.attention.products import matmul, matmul_transposed


def output(head: Head, rows_N: Array, columns_NxM: Array | None, fused: str | None) -> Array:
    """[N, T, D]. With no columns listed, the rows see everything."""
    if head.mixer is not softmax or not len(rows_N):
        listed_NxM = head.everything(rows_N) if columns_NxM is None else columns_NxM
        return partial(head, rows_N, listed_NxM).output()
    if columns_NxM is None:
        result = softmax_attention(fused, *_problems(head, rows_N, None))
        return result.reshape(len(rows_N), *head.q.shape[1:])
    if fused:
        # In order and with the empty slots last, the hidden keys are the last keys.
        columns_NxM = jnp.sort(columns_NxM.astype(jnp.uint32), axis=1).astype(jnp.int32)
    return head.in_chunks(
        lambda *where: softmax_attention(fused, *_problems(head, *where)), rows_N, columns_NxM
    )


def partial(head: Head, rows_N: Array, columns_NxM: Array) -> Partial:
    """The same, in a form that merges with more."""
    if head.mixer is aft:
        return aft_blocks.mix_rows(head, rows_N, columns_NxM)
    return head.mix_rows(head.mixer, rows_N, columns_NxM)


def weighed(
    head: Head, rows_N: Array, columns_NxM: Array | None, measure: Measure[T]
) -> tuple[Partial, T]:
    """The rows' attention, [N, T, ...], and a measure of each listed block's weight in it."""
    if head.mixer is not softmax or not len(rows_N):
        listed_NxM = head.everything(rows_N) if columns_NxM is None else columns_NxM
        if head.mixer is aft:
            return aft_blocks.weigh_cells(head, rows_N, listed_NxM, measure)
        return head.weigh_cells(head.mixer, rows_N, listed_NxM, measure)
    mix = functools.partial(_weighed_softmax, head, measure)
    return mix(rows_N, None) if columns_NxM is None else head.in_chunks(mix, rows_N, columns_NxM)


def exactly(head: Head, measure: Measure[T]) -> T:
    """The measure of every row over every block, in quadratic time."""
    block_N = jnp.arange(len(head.mask))
    step = min(len(block_N), -(-queries_at_once() // head.mask.shape[1]))
    results = jax.lax.map(lambda x: weighed(head, x, None, measure)[1], to_blocks(block_N, step))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[: len(block_N)], results)


def mass(head: Head, rows_N: Array, total: Partial, cells: Weight) -> Array:
    """[N, M]: each block's share of the total weight, as a mean over tokens and channels."""
    scaled = cells.denominator * jnp.exp(cells.log_scale - total.log_scale[:, None])
    return token_mean(head, rows_N, scaled / jnp.where(scaled > 0, total.denominator[:, None], 1))


def token_mean(head: Head, rows_N: Array, x_NxMxTxD: Array) -> Array:
    """[N, M]: the mean over each row's real tokens, and over channels."""
    real_Nx1xT = head.mask[rows_N, None]
    return (x_NxMxTxD.mean(3) * real_Nx1xT).sum(2) / jnp.maximum(real_Nx1xT.sum(2), 1)


def _weighed_softmax(
    head: Head, measure: Measure[T], rows_N: Array, columns_NxM: Array | None
) -> tuple[Partial, T]:
    q, k, v, bias = _problems(head, rows_N, columns_NxM)
    logits = matmul_transposed(q, k) + bias
    top = jnp.maximum(logits.max(-1, keepdims=True), EMPTY)
    weights = jnp.exp(logits - top)
    shape = len(rows_N), head.mask.shape[1], -1
    cells_NxTxM, top_NxTx1 = weights.reshape(*shape, shape[1]).sum(3), top.reshape(shape)
    rows = Partial(matmul(weights, v).reshape(shape), cells_NxTxM.sum(2, keepdims=True), top_NxTx1)
    cells = Weight(cells_NxTxM.swapaxes(1, 2)[..., None], top_NxTx1[:, None])
    return rows, measure(rows_N, rows, cells)


def _problems(head: Head, rows_N: Array, columns_NxM: Array | None) -> tuple[Array, ...]:
    """The kernel's inputs: a problem for each row, or one for all rows that see everything."""
    if columns_NxM is not None:
        k, v, bias, visible = head.gather(rows_N, columns_NxM)
        return head.q[rows_N], k, v, jnp.where(visible, bias, -jnp.inf).astype(k.dtype)
    q, k, v, visible = (
        jax.lax.collapse(x, 0, 2) for x in (head.q[rows_N], head.k, head.v, head.mask)
    )
    bias_NxTxS = head.gather(rows_N, head.everything(rows_N))[2]
    # A bias of one row for each block is no bias at all, unless a block is one token.
    same = bias_NxTxS.shape[1] < head.mask.shape[1]
    bias = bias_NxTxS[0] if same else jax.lax.collapse(bias_NxTxS, 0, 2)
    return q, k, v, jnp.where(visible, bias, -jnp.inf).astype(k.dtype)
