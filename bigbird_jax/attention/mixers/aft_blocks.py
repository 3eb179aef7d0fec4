"""AFT's sums over a group of keys, and over listed blocks.

A *near* block needs a product of exp(w) with exp(K). For a *far* block, beyond the bias's reach, w
is one constant, so only the block's sums are needed.
"""

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.bias import blocks_within
from bigbird_jax.attention.blocks import Blocks
from bigbird_jax.attention.partial import (
    EMPTY,
    Partial,
    less_largest,
    merge,
    merge_along,
    stable_exp,
)
from bigbird_jax.attention.products import matmul

# AFT multiplies exp(w) by exp(K) in a matmul, so exp(w) and its sums must fit in float32.
AFT_BIAS_LIMIT = 60.0


def clip_bias(bias: Array) -> Array:
    """w, held within what float32 can sum."""
    return jnp.clip(bias, -AFT_BIAS_LIMIT, AFT_BIAS_LIMIT)


def exp_bias(bias: Array) -> Array:
    """exp(w) of the clipped w."""
    return jnp.exp(clip_bias(bias))


def mix(q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array) -> Partial:
    """AFT as a `Mixer`.

    If w spans R, a key as far as R below the largest can still dominate, and the gradients hold
    factors as large as exp(R). With R up to 120, neither fits float32. So the largest exp(w) and
    the largest exp(K) are each scaled to exp(R / 3). No factor or sum, forward or backward, then
    exceeds exp(2 R / 3) times the values, and keys count down to 87 + R / 3 below the largest.
    """
    w = clip_bias(bias)
    high, low = jax.lax.stop_gradient((w.max(), w.min()))
    boost = (high - low) / 3
    position_TxS = jnp.broadcast_to(jnp.exp(w - high + boost), (len(w), len(k_SxD)))
    if visible.shape[0] == 1:
        below_top_SxD, top = less_largest(k_SxD, visible.T, axis=0)
        content_SxD = jnp.exp(below_top_SxD + boost)
        sums = matmul(position_TxS, content_SxD * v_SxD), matmul(position_TxS, content_SxD)
    else:
        # Each row needs a maximum of its own: one taken over keys it cannot see can underflow it.
        below_top_TxSxD, top_Tx1xD = less_largest(k_SxD[None], visible[:, :, None], axis=1)
        weight_TxSxD = jnp.exp(below_top_TxSxD + boost) * position_TxS[:, :, None]
        sums, top = ((weight_TxSxD * v_SxD).sum(1), weight_TxSxD.sum(1)), top_Tx1xD[:, 0]
    numerator, denominator = (x * jnp.exp(high - 2 * boost) for x in sums)
    return Partial(jax.nn.sigmoid(q_TxD) * numerator, denominator, top)


def block_sums(blocks: Blocks) -> Partial:
    """[N, 1, D]: each block's real keys as a whole, with no bias and no gate."""
    weight_NxSxD, top_Nx1xD = stable_exp(blocks.k, blocks.mask[:, :, None], axis=1)
    sums = (x.sum(1, keepdims=True) for x in (weight_NxSxD * blocks.v, weight_NxSxD))
    return Partial(*sums, top_Nx1xD)


def gated(q_NxTxD: Array, sums: Partial) -> Partial:
    """The sums, with each query's gate on the numerator."""
    return sums._replace(numerator=jax.nn.sigmoid(q_NxTxD) * sums.numerator)


def mix_rows(blocks: Blocks, rows_N: Array, columns_NxM: Array) -> Partial:
    """As `Blocks.mix_rows`, for rows whose queries all see the same keys."""
    reach = blocks.bias.reach
    near = len(blocks.mask) if reach is None else blocks_within(reach, blocks.mask.shape[1])
    if columns_NxM.shape[1] <= 2 * near + 1:
        return blocks.mix_rows(mix, rows_N, columns_NxM)

    is_listed_NxM, offset_NxM = columns_NxM >= 0, columns_NxM - rows_N[:, None]
    offset_K = jnp.arange(-near, near + 1)
    times_NxK = ((offset_NxM[:, :, None] == offset_K) & is_listed_NxM[:, :, None]).sum(1)

    def mix_near(rows_N: Array, times_NxK: Array) -> Partial:
        band_NxK = jnp.where(times_NxK > 0, rows_N[:, None] + offset_K, -1)
        k, v, bias, visible = blocks.gather(rows_N, band_NxK)
        # A block that is listed twice counts twice.
        log_times_NxS = jnp.log(jnp.maximum(times_NxK, 1)).repeat(blocks.mask.shape[1], axis=1)
        k += log_times_NxS[:, :, None].astype(k.dtype)
        return jax.vmap(mix)(blocks.q[rows_N], k, v, bias, visible)

    is_far = (is_listed_NxM & (abs(offset_NxM) > near))[:, :, None, None]
    weight = is_far * exp_bias(blocks.bias.far())[(offset_NxM > 0).astype(int)][:, :, None, None]
    numerator, denominator, top = (x[jnp.maximum(columns_NxM, 0)] for x in block_sums(blocks))
    cells = Partial(weight * numerator, weight * denominator, jnp.where(is_far, top, EMPTY))
    far = gated(blocks.q[rows_N], merge_along(cells, axis=1))
    return merge(blocks.in_chunks(mix_near, rows_N, times_NxK), far)
