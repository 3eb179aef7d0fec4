"""AFT over the fully connected graph, in memory that grows linearly with the length."""

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.bias import blocks_within
from bigbird_jax.attention.blocks import Blocks, Tokens
from bigbird_jax.attention.mixers import aft_blocks
from bigbird_jax.attention.mixers.aft_blocks import exp_bias, mix
from bigbird_jax.attention.partial import EMPTY, Partial, merge

BLOCK = 64
# A causal diagonal block costs block_size times as much as any other, so these are small.
CAUSAL_BLOCK = 16


def attend(tokens: Tokens) -> Array:
    """[T, D], perhaps with rows of padding after it.

    The time is linear too, if the bias is constant beyond some distance.
    """
    causal = tokens.causal
    blocks = tokens._replace(causal=False).in_blocks(CAUSAL_BLOCK if causal else BLOCK)
    num_blocks, size = blocks.mask.shape
    block_N = jnp.arange(num_blocks)
    if blocks.bias.reach is None:
        result = _row_by_row(blocks, causal)
    else:
        near = min(blocks_within(blocks.bias.reach, size), num_blocks - 1)
        result = _far_blocks(blocks, near, causal)
        offset_M = jnp.arange(-near, 0 if causal else near + 1)
        if len(offset_M):
            columns_NxM = block_N[:, None] + offset_M
            result = merge(result, aft_blocks.mix_rows(blocks, block_N, columns_NxM))
    if causal:
        # So far, each block has seen only the blocks before it.
        bias_NxTxS = blocks.bias.tiles(block_N, block_N[:, None], size)[:, 0]
        visible_NxTxS = blocks.mask[:, None] & jnp.tri(size, dtype=bool)
        own = jax.vmap(mix)(blocks.q, blocks.k, blocks.v, bias_NxTxS, visible_NxTxS)
        result = merge(result, own)
    return jax.lax.collapse(result.output(), 0, 2)


def _row_by_row(blocks: Blocks, causal: bool) -> Partial:
    """Each block over all blocks, or over all earlier ones if causal."""
    num_blocks, size = blocks.mask.shape
    k_SxD, v_SxD, mask_S = (jax.lax.collapse(x, 0, 2) for x in (blocks.k, blocks.v, blocks.mask))

    def attend_row(row: Array) -> Partial:
        visible_S = mask_S & (jnp.arange(len(mask_S)) < row * size) if causal else mask_S
        bias_TxS = blocks.bias.strip(row * size, size, len(mask_S))
        return mix(blocks.q[row], k_SxD, v_SxD, bias_TxS, visible_S[None])

    return jax.lax.map(jax.checkpoint(attend_row, prevent_cse=False), jnp.arange(num_blocks))


def _far_blocks(blocks: Blocks, near: int, causal: bool) -> Partial:
    """Each block over the blocks more than `near` away, as running sums from each end."""
    sums = aft_blocks.block_sums(blocks)
    zero_1xD = jnp.zeros_like(sums.log_scale[0])
    nothing = Partial(zero_1xD, zero_1xD, zero_1xD + EMPTY)

    def one_side(weight: Array, reverse: bool) -> Partial:
        def delay(x: Array, fill: Array) -> Array:
            filler = jnp.tile(fill, (near, 1, 1))
            parts = [x[near:], filler] if reverse else [filler, x[: len(x) - near]]
            return jnp.concatenate(parts)

        delayed = jax.tree.map(delay, sums, nothing)
        _, total = jax.lax.scan(lambda a, b: (merge(a, b), a), nothing, delayed, reverse=reverse)
        return Partial(total.numerator * weight, total.denominator * weight, total.log_scale)

    earlier, later = exp_bias(blocks.bias.far())
    far = one_side(earlier, reverse=False)
    if not causal:
        far = merge(far, one_side(later, reverse=True))
    return aft_blocks.gated(blocks.q, far)
