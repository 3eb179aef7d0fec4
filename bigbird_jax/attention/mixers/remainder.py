"""The remainder: each block that a row does not attend to stands in as one key.

docs/bayesian-selector.md has the equations, and `reference.softmax_remainder` spells them out.
"""

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.blocks import Blocks, Mix
from bigbird_jax.attention.partial import Partial, stable_exp


def attend_stand_ins(
    mixer: Mix, head: Blocks, left_out_NxN: Array, k_NxD: Array, v_NxD: Array, offset: Array | float
) -> Partial:
    """[N, T, ...]: each row over one key and value for each block, with `offset` on its bias."""
    bias_NxN = head.pooled_bias() + offset
    over_rows = jax.vmap(mixer, (0, None, None, 0, 0))
    return over_rows(head.q, k_NxD, v_NxD, bias_NxN[:, None], left_out_NxN[:, None])


def aft_remainder(aft: Mix, head: Blocks, left_out_NxN: Array) -> Partial:
    """AFT weighs a block's keys alike for every query, so this is exact where w is constant."""
    share_NxSxD, lse_NxD = _shares(head, head.k)
    return attend_stand_ins(aft, head, left_out_NxN, lse_NxD, (share_NxSxD * head.v).sum(1), 0.0)


def softmax_remainder(softmax: Mix, head: Blocks, left_out_NxN: Array) -> Partial:
    """A block's attention, expanded around the document's mean query, for which it is exact."""
    mean_q_D = head.q.sum((0, 1)) / jnp.maximum(head.mask.sum(), 1)
    share_NxSx1, lse_Nx1 = _shares(head, (head.k * mean_q_D).sum(2, keepdims=True))
    k_NxD, v_NxD = ((share_NxSx1 * x).sum(1) for x in (head.k, head.v))
    offset_N = lse_Nx1[:, 0] - (k_NxD * mean_q_D).sum(1)
    rest = attend_stand_ins(softmax, head, left_out_NxN, k_NxD, v_NxD, offset_N)

    # The next terms need covariances within a block, and take their mean over the blocks.
    spread_NxSxD = share_NxSx1 * (head.k - k_NxD[:, None]) / jnp.maximum(head.mask.any(1).sum(), 1)
    kk_DxD, kv_DxD = (
        jnp.einsum("nsa,nsb->ab", spread_NxSxD, x) for x in (head.k - k_NxD[:, None], head.v)
    )
    q_NxTxD = head.q - mean_q_D
    variance_NxTx1 = jnp.maximum(((q_NxTxD @ kk_DxD) * q_NxTxD).sum(2, keepdims=True), 0)
    # Once a few keys take all of a block's weight, both terms level off.
    damping_NxTx1 = jnp.sqrt(1 + variance_NxTx1 / 2)
    return Partial(
        rest.numerator + rest.denominator * (q_NxTxD @ kv_DxD) / damping_NxTx1,
        rest.denominator,
        rest.log_scale + jnp.where(rest.denominator > 0, 2 * (damping_NxTx1 - 1), 0),
    )


def _shares(head: Blocks, logits_NxSxD: Array) -> tuple[Array, Array]:
    """The softmax over each block's real keys, and its log-sum-exp; 0 for an empty block."""
    weight_NxSxD, top_Nx1xD = stable_exp(logits_NxSxD, head.mask[:, :, None], axis=1)
    total_Nx1xD = weight_NxSxD.sum(1, keepdims=True)
    is_real = total_Nx1xD > 0
    total_Nx1xD = jnp.where(is_real, total_Nx1xD, 1)
    return weight_NxSxD / total_Nx1xD, jnp.where(is_real, jnp.log(total_Nx1xD) + top_Nx1xD, 0)[:, 0]
