"""Softmax attention in plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.bias import NoBias
from bigbird_jax.attention.blocks import Blocks, Measure, T, Tokens, queries_at_once
from bigbird_jax.attention.derivatives import Kernel
from bigbird_jax.attention.mixers.base import BlockMixer, in_query_chunks
from bigbird_jax.attention.mixers.remainder import softmax_remainder
from bigbird_jax.attention.mixers.softmax_kernel import softmax_attention
from bigbird_jax.attention.partial import EMPTY, Partial, Weight, stable_exp
from bigbird_jax.attention.products import matmul, matmul_transposed


class Softmax(BlockMixer):
    """Vaswani et al. 2017, equation 1, for queries that are already scaled."""

    is_softmax_of_logits = True

    def __init__(self, kernel: Kernel | None = None) -> None:
        self.kernel = kernel

    def __call__(
        self, q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array
    ) -> Partial:
        weight_TxS, top_Tx1 = stable_exp(matmul_transposed(q_TxD, k_SxD) + bias, visible, axis=1)
        return Partial(matmul(weight_TxS, v_SxD), weight_TxS.sum(1, keepdims=True), top_Tx1)

    def output(self, blocks: Blocks, rows_N: Array, columns_NxM: Array | None) -> Array:
        if not len(rows_N):
            return super().output(blocks, rows_N, columns_NxM)
        if columns_NxM is None:
            result = softmax_attention(self.kernel, *_kernel_inputs(blocks, rows_N, None))
            return result.reshape(len(rows_N), *blocks.q.shape[1:])
        return blocks.in_chunks(
            lambda *where: softmax_attention(self.kernel, *_kernel_inputs(blocks, *where)),
            rows_N,
            columns_NxM,
        )

    def weigh(
        self, blocks: Blocks, rows_N: Array, columns_NxM: Array | None, measure: Measure[T]
    ) -> tuple[Partial, T]:
        if not len(rows_N):
            return super().weigh(blocks, rows_N, columns_NxM, measure)
        weigh = functools.partial(_weigh, blocks, measure)
        if columns_NxM is None:
            return weigh(rows_N, None)
        return blocks.in_chunks(weigh, rows_N, columns_NxM)

    def dense(self, tokens: Tokens) -> Array:
        def attend(q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array) -> Array:
            # A fused kernel would take the bias of a lone query for a mask.
            kernel = self.kernel if len(q_TxD) > 1 else None
            return softmax_attention(kernel, q_TxD, k_SxD, v_SxD, _hide(bias, visible, k_SxD))

        # If all queries share one row of bias, a fused kernel holds nothing as large as the logits.
        one_row = isinstance(tokens.bias, NoBias) and not tokens.causal and tokens.pairs is None
        most = len(tokens.q) if self.kernel and one_row else queries_at_once()
        return in_query_chunks(tokens, most, attend)

    def remainder(self, blocks: Blocks, left_out_NxN: Array) -> Partial:
        return softmax_remainder(self, blocks, left_out_NxN)

    def with_kernel(self, kernel: Kernel | None) -> "Softmax":
        return Softmax(kernel)


softmax = Softmax()


def _weigh(
    blocks: Blocks, measure: Measure[T], rows_N: Array, columns_NxM: Array | None
) -> tuple[Partial, T]:
    q, k, v, bias = _kernel_inputs(blocks, rows_N, columns_NxM)
    logits = matmul_transposed(q, k) + bias
    top = jnp.maximum(logits.max(-1, keepdims=True), EMPTY)
    weights = jnp.exp(logits - top)
    shape = len(rows_N), blocks.mask.shape[1], -1
    cells_NxTxM, top_NxTx1 = weights.reshape(*shape, shape[1]).sum(3), top.reshape(shape)
    rows = Partial(matmul(weights, v).reshape(shape), cells_NxTxM.sum(2, keepdims=True), top_NxTx1)
    cells = Weight(cells_NxTxM.swapaxes(1, 2)[..., None], top_NxTx1[:, None])
    return rows, measure(rows_N, rows, cells)


def _kernel_inputs(blocks: Blocks, rows_N: Array, columns_NxM: Array | None) -> tuple[Array, ...]:
    """q, k, v and the bias: a problem for each row, or one for all rows that see everything."""
    if columns_NxM is not None:
        k, v, bias, visible = blocks.gather(rows_N, columns_NxM)
        return blocks.q[rows_N], k, v, _hide(bias, visible, k)
    q, k, v = (jax.lax.collapse(x, 0, 2) for x in (blocks.q[rows_N], blocks.k, blocks.v))
    bias_NxTxS = _hide(*blocks.gather(rows_N, blocks.everything(rows_N))[2:], k)
    # A bias of one row for each block is the same for all, unless a block is one token.
    same = bias_NxTxS.shape[1] < blocks.mask.shape[1]
    return q, k, v, bias_NxTxS[0] if same else jax.lax.collapse(bias_NxTxS, 0, 2)


def _hide(bias: Array, visible: Array, like: Array) -> Array:
    return jnp.where(visible, bias, -jnp.inf).astype(like.dtype)
