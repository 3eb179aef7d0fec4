"""The fully connected graph, for one head, in memory that grows linearly with the length."""

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention import aft_blocks
from bigbird_jax.attention.bias import Bias, NoBias, blocks_within
from bigbird_jax.attention.head import Blocks, queries_at_once, to_blocks
from bigbird_jax.attention.kernel import softmax_attention
from bigbird_jax.attention.mixers import (
    EMPTY,
    Mixer,
    Partial,
    aft,
    exp_bias,
    merge,
    softmax,
)

AFT_BLOCK = 64
# A causal diagonal block costs block_size times as much as any other, so these are small.
CAUSAL_AFT_BLOCK = 16


def attend_dense(
    mixer: Mixer,
    q_TxD: Array,
    k_SxD: Array,
    v_SxD: Array,
    mask_S: Array,
    bias: Bias,
    causal: bool,
    fused: str | None = None,
) -> Array:
    """The output for every query, and perhaps some rows of padding after them."""
    if mixer is aft:
        size = CAUSAL_AFT_BLOCK if causal else AFT_BLOCK
        q, k, v, mask = (to_blocks(x, size) for x in (q_TxD, k_SxD, v_SxD, mask_S))
        return jax.lax.collapse(_dense_aft(Blocks(q, k, v, mask, bias), causal).output(), 0, 2)

    # Without a bias, cuDNN holds nothing of the size of the logits.
    whole = fused and isinstance(bias, NoBias) and not causal
    num_chunks = 1 if whole else -(-len(q_TxD) // queries_at_once())
    size = -(-len(q_TxD) // num_chunks)

    columns_1xM = jnp.arange(-(-len(k_SxD) // size))[None]

    def attend_chunk(row: Array, chunk_TxD: Array) -> Array:
        visible = mask_S[None]
        if causal:
            visible &= jnp.arange(len(k_SxD)) <= row * size + jnp.arange(size)[:, None]
        # Whole tiles: XLA would fuse a strip's index arithmetic into exp, and not vectorise it.
        bias_TxMxS = bias.tiles(row[None], columns_1xM, size)[0].swapaxes(0, 1)
        bias_TxS = jax.lax.collapse(bias_TxMxS, 1)[:, : len(k_SxD)]
        if mixer is not softmax:
            return mixer(chunk_TxD, k_SxD, v_SxD, bias_TxS, visible).output()
        bias_TxS = jnp.where(visible, bias_TxS, -jnp.inf).astype(k_SxD.dtype)
        # cuDNN would take the bias of a lone query for a mask.
        return softmax_attention(fused if size > 1 else None, chunk_TxD, k_SxD, v_SxD, bias_TxS)

    if num_chunks == 1:
        return attend_chunk(jnp.int32(0), q_TxD)
    chunks = (jnp.arange(num_chunks), to_blocks(q_TxD, size))
    output = jax.lax.map(jax.checkpoint(lambda x: attend_chunk(*x), prevent_cse=False), chunks)
    return jax.lax.collapse(output, 0, 2)


def _dense_aft(blocks: Blocks, causal: bool) -> Partial:
    """Linear time, too, if the bias is constant beyond some distance."""
    num_blocks, size = blocks.mask.shape
    block_N = jnp.arange(num_blocks)
    if blocks.bias.reach is None:
        result = _aft_row_by_row(blocks, causal)
    else:
        near = min(blocks_within(blocks.bias.reach, size), num_blocks - 1)
        result = _aft_far(blocks, near, causal)
        offset_M = jnp.arange(-near, 0 if causal else near + 1)
        if len(offset_M):
            columns_NxM = block_N[:, None] + offset_M
            columns_NxM = jnp.where(columns_NxM < num_blocks, columns_NxM, -1)
            result = merge(result, aft_blocks.mix_rows(blocks, block_N, columns_NxM))
    if not causal:
        return result
    bias_NxTxS = blocks.bias.tiles(block_N, block_N[:, None], size)[:, 0]
    visible_NxTxS = blocks.mask[:, None] & jnp.tri(size, dtype=bool)
    return merge(result, jax.vmap(aft)(blocks.q, blocks.k, blocks.v, bias_NxTxS, visible_NxTxS))


def _aft_row_by_row(blocks: Blocks, causal: bool) -> Partial:
    """Each block over all blocks, or over all earlier ones if causal."""
    num_blocks, size = blocks.mask.shape
    k_SxD, v_SxD, mask_S = (jax.lax.collapse(x, 0, 2) for x in (blocks.k, blocks.v, blocks.mask))

    def attend_row(row: Array) -> Partial:
        visible_S = mask_S & (jnp.arange(len(mask_S)) < row * size) if causal else mask_S
        bias_TxS = blocks.bias.strip(row * size, size, len(mask_S))
        return aft(blocks.q[row], k_SxD, v_SxD, bias_TxS, visible_S[None])

    return jax.lax.map(jax.checkpoint(attend_row, prevent_cse=False), jnp.arange(num_blocks))


def _aft_far(blocks: Blocks, near: int, causal: bool) -> Partial:
    """Each block over the blocks more than `near` away, as running sums from each end."""
    sums = aft_blocks.content_of(blocks).sums()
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
    return far._replace(numerator=jax.nn.sigmoid(blocks.q) * far.numerator)
