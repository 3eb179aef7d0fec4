"""AFT's sums over a group of keys, and over listed blocks.

A *near* block needs a product of exp(w) with exp(K). For a *far* block, beyond the bias's reach, w
is one constant, so only the block's sums are needed.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.bias import RelativeBias, blocks_within
from bigbird_jax.attention.blocks import Blocks, Mix
from bigbird_jax.attention.partial import (
    EMPTY,
    Partial,
    merge,
    merge_along,
    minus_max,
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


class Scaling(NamedTuple):
    """Keeps AFT's two factors, exp(w) and exp(K), within float32.

    If w spans R, a key as far as R below the largest can still dominate, and the gradients hold
    factors as large as exp(R). With R up to 120, neither fits. So the largest of each factor is
    scaled to exp(R / 3). No factor or sum, forward or backward, then exceeds exp(2 R / 3) times
    the values, and keys count down to 87 + R / 3 below the largest.
    """

    highest_bias: Array
    boost: Array
    """R / 3."""

    @classmethod
    def of(cls, bias: Array) -> Self:
        """For these values of w."""
        w = jax.lax.stop_gradient(clip_bias(bias))
        return cls(w.max(), (w.max() - w.min()) / 3)

    def positions(self, bias: Array) -> Array:
        """The scaled exp(w)."""
        return jnp.exp(clip_bias(bias) - self.highest_bias + self.boost)

    def mix(
        self, q_TxD: Array, k_SxD: Array, v_SxD: Array, positions: Array, visible: Array
    ) -> Partial:
        """AFT as a `Mixer` that takes `positions` in place of the bias."""
        position_TxS = jnp.broadcast_to(positions, (len(positions), len(k_SxD)))
        if visible.shape[0] == 1:
            below_top_SxD, top = minus_max(k_SxD, visible.T, axis=0)
            content_SxD = jnp.exp(below_top_SxD + self.boost)
            sums = matmul(position_TxS, content_SxD * v_SxD), matmul(position_TxS, content_SxD)
        else:
            # Each row needs a maximum of its own: one over keys it cannot see can underflow it.
            below_top_TxSxD, top_Tx1xD = minus_max(k_SxD[None], visible[:, :, None], axis=1)
            weight_TxSxD = jnp.exp(below_top_TxSxD + self.boost) * position_TxS[:, :, None]
            sums, top = ((weight_TxSxD * v_SxD).sum(1), weight_TxSxD.sum(1)), top_Tx1xD[:, 0]
        numerator, denominator = (x * jnp.exp(self.highest_bias - 2 * self.boost) for x in sums)
        return Partial(jax.nn.sigmoid(q_TxD) * numerator, denominator, top)


def mix(q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array) -> Partial:
    """AFT as a `Mixer`."""
    scaling = Scaling.of(bias)
    return scaling.mix(q_TxD, k_SxD, v_SxD, scaling.positions(bias), visible)


def with_exp_table(blocks: Blocks) -> tuple[Blocks, Mix]:
    """Blocks and a mixer that together are AFT, with a table's exponentials taken only once."""
    if not isinstance(blocks.bias, RelativeBias):
        return blocks, mix
    scaling = Scaling.of(blocks.bias.table)
    positions = RelativeBias(scaling.positions(blocks.bias.table))
    return dataclasses.replace(blocks, bias=positions), scaling.mix


def block_sums(blocks: Blocks) -> Partial:
    """[N, 1, D]: each block's real keys as a whole, with no bias and no gate."""
    weight_NxSxD, top_Nx1xD = stable_exp(blocks.k, blocks.mask[:, :, None], axis=1)
    numerator_Nx1xD = (weight_NxSxD * blocks.v).sum(1, keepdims=True)
    return Partial(numerator_Nx1xD, weight_NxSxD.sum(1, keepdims=True), top_Nx1xD)


def gated(q_NxTxD: Array, sums: Partial) -> Partial:
    """The sums, with each query's gate on the numerator."""
    return sums._replace(numerator=jax.nn.sigmoid(q_NxTxD) * sums.numerator)


def mix_rows(blocks: Blocks, rows_N: Array, columns_NxM: Array) -> Partial:
    """As `Blocks.mix_rows`, for rows whose queries all see the same keys."""
    reach = blocks.bias.reach
    scaled, mixer = with_exp_table(blocks)
    near = len(blocks.mask) if reach is None else blocks_within(reach, blocks.mask.shape[1])
    if columns_NxM.shape[1] <= 2 * near + 1:
        return scaled.mix_rows(mixer, rows_N, columns_NxM)

    # How many times each row lists each of the K blocks that are near it.
    is_listed_NxM, offset_NxM = columns_NxM >= 0, columns_NxM - rows_N[:, None]
    offset_K = jnp.arange(-near, near + 1)
    times_NxK = ((offset_NxM[:, :, None] == offset_K) & is_listed_NxM[:, :, None]).sum(1)

    def mix_near(rows_N: Array, times_NxK: Array) -> Partial:
        band_NxK = jnp.where(times_NxK > 0, rows_N[:, None] + offset_K, -1)
        k, v, bias, visible = scaled.gather(rows_N, band_NxK)
        # A block that is listed twice counts twice.
        log_times_NxS = jnp.log(jnp.maximum(times_NxK, 1)).repeat(blocks.mask.shape[1], axis=1)
        k += log_times_NxS[:, :, None].astype(k.dtype)
        return jax.vmap(mixer)(blocks.q[rows_N], k, v, bias, visible)

    is_far = (is_listed_NxM & (abs(offset_NxM) > near))[:, :, None, None]
    side_NxM = (offset_NxM > 0).astype(int)
    weight = is_far * exp_bias(blocks.bias.far())[side_NxM][:, :, None, None]
    numerator, denominator, top = (x[jnp.maximum(columns_NxM, 0)] for x in block_sums(blocks))
    cells = Partial(weight * numerator, weight * denominator, jnp.where(is_far, top, EMPTY))
    far = gated(blocks.q[rows_N], merge_along(cells, axis=1))
    return merge(blocks.in_chunks(mix_near, rows_N, times_NxK), far)
