"""The Attention Free Transformer in plain JAX."""

import dataclasses
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.blocks import Blocks, Measure, T, Tokens
from bigbird_jax.attention.derivatives import Kernel
from bigbird_jax.attention.mixers import aft_blocks, aft_dense
from bigbird_jax.attention.mixers.base import BlockMixer
from bigbird_jax.attention.mixers.priors import Prior, aft_prior
from bigbird_jax.attention.mixers.remainder import aft_remainder
from bigbird_jax.attention.partial import Partial, Weight, merge

if TYPE_CHECKING:
    from bigbird_jax.attention.head import Head


class AttentionFree(BlockMixer):
    """Zhai et al. 2021, equation 2: sigmoid(Q_t) sum_s exp(K_s + w_ts) V_s / sum_s exp(K_s + w_ts).

    Keys may have any size. The bias is clipped to +-60.
    """

    matches_queries_to_keys = False

    def __call__(
        self, q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array
    ) -> Partial:
        return aft_blocks.mix(q_TxD, k_SxD, v_SxD, bias, visible)

    def rows(self, blocks: Blocks, rows_N: Array, columns_NxM: Array) -> Partial:
        if blocks.pairs is not None:
            return super().rows(blocks, rows_N, columns_NxM)
        if not blocks.causal:
            return aft_blocks.mix_rows(blocks, rows_N, columns_NxM)
        # Only in a row's own block do its queries see different keys, which is the costly case.
        own_Nx1 = rows_N[:, None]
        earlier_NxM = jnp.where(columns_NxM < own_Nx1, columns_NxM, -1)
        own_Nx1 = jnp.where((columns_NxM == own_Nx1).any(1, keepdims=True), own_Nx1, -1)
        return merge(
            self.rows(dataclasses.replace(blocks, causal=False), rows_N, earlier_NxM),
            super().rows(blocks, rows_N, own_Nx1),
        )

    def weigh(
        self, blocks: Blocks, rows_N: Array, columns_NxM: Array | None, measure: Measure[T]
    ) -> tuple[Partial, T]:
        blocks, mixer = aft_blocks.prepared(blocks)
        return blocks.weigh_cells(mixer, rows_N, blocks.or_everything(rows_N, columns_NxM), measure)

    def dense(self, tokens: Tokens, fused: Kernel | None) -> Array:
        if tokens.pairs is not None:
            return super().dense(tokens, fused)
        return aft_dense.attend(tokens)

    def remainder(self, blocks: Blocks, left_out_NxN: Array) -> Partial:
        return aft_remainder(self, blocks, left_out_NxN)

    def prior(self, head: "Head", fixed: Weight) -> Prior:
        return aft_prior(head, fixed.log())

    def ranking_queries(self, blocks: Blocks) -> Array:
        # Q is a gate. The logit, averaged over channels, is that of a constant query.
        return jnp.full_like(blocks.q, 1 / blocks.q.shape[2])


aft = AttentionFree()
