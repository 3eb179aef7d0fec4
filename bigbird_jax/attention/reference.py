"""Attention as the equations have it: dense, slow, and sharing no code with the fast paths.

The tests run it in float64. Use it to check a selector or a bias of your own.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bigbird_jax.attention.bias import Bias, FactorisedBias, RelativeBias
from bigbird_jax.attention.graph import BlockPattern


def block_graph(
    pattern: BlockPattern,
    num_real: int | Sequence[int],
    extra_NxM: np.ndarray,
    causal: bool = False,
) -> np.ndarray:
    """[N, N]: whether block i sees block j.

    The document's real blocks are the first `num_real`, or those in that list.
    """
    real = list(num_real if isinstance(num_real, Sequence) else range(num_real))
    from_each_end = [block for pair in zip(real, reversed(real), strict=True) for block in pair]
    is_global = set(from_each_end[: pattern.num_global : 2 if causal else 1])
    sees_NxN = np.zeros((len(extra_NxM), len(extra_NxM)), bool)
    for i in real:
        for j in real:
            in_window = abs(i - j) <= pattern.num_window // 2
            sees_NxN[i, j] = in_window or i in is_global or j in is_global or j in extra_NxM[i]
    return np.tril(sees_NxN) if causal else sees_NxN


def connections(
    mask_BxL: np.ndarray, pattern: BlockPattern | None, extra: np.ndarray, causal: bool = False
) -> np.ndarray:
    """[B, H, L, L]: whether token t sees token s, given the picks that `attend` returned."""
    length = mask_BxL.shape[1]
    sees = np.repeat(mask_BxL[:, None, :, None] & mask_BxL[:, None, None, :], extra.shape[1], 1)
    if pattern is not None:
        for b, h in np.ndindex(extra.shape[:2]):
            # A document's first block begins at its first real token.
            shift = mask_BxL[b].argmax() % pattern.block_size
            block_L = np.maximum(np.arange(length) - shift, 0) // pattern.block_size
            real = sorted(set(block_L[mask_BxL[b]]))
            sees[b, h] &= block_graph(pattern, real, extra[b, h], causal)[block_L][:, block_L]
    return sees & np.tri(length, dtype=bool) if causal else sees


def bias_matrix(bias: Bias | None, length: int) -> Array:
    """w, as [H, L, L] or, if the heads share it, [1, L, L]."""
    distance_LxL = np.arange(length) - np.arange(length)[:, None]
    if isinstance(bias, RelativeBias):
        return bias.table[:, bias.reach + np.clip(distance_LxL, -bias.reach, bias.reach)]
    if isinstance(bias, FactorisedBias):
        inside_LxL = abs(distance_LxL) < (bias.window or length)
        return (bias.u[:length] @ bias.v[:length].T * inside_LxL)[None]
    return jnp.zeros((1, length, length))


def softmax(q: Array, k: Array, v: Array, w_HxLxL: Array, sees_BxHxLxL: np.ndarray) -> Array:
    """Scaled dot-product attention. q, k and v are [B, L, H, D]."""
    logits = jnp.einsum("bthd,bshd->bhts", q, k) / np.sqrt(q.shape[-1]) + w_HxLxL
    weights = jax.nn.softmax(jnp.where(sees_BxHxLxL, logits, -1e30), axis=3) * sees_BxHxLxL
    return jnp.einsum("bhts,bshd->bthd", weights, v)


def aft(q: Array, k: Array, v: Array, w_HxLxL: Array, sees_BxHxLxL: np.ndarray) -> Array:
    """AFT, as a softmax of K + w over the keys, for each channel. q, k and v are [B, L, H, D]."""
    logits = k.swapaxes(1, 2)[:, :, None] + w_HxLxL[..., None]
    sees = sees_BxHxLxL[..., None]
    weights = jax.nn.softmax(jnp.where(sees, logits, -1e30), axis=3) * sees
    return jax.nn.sigmoid(q) * jnp.einsum("bhtsd,bshd->bthd", weights, v)


def softmax_remainder(
    q_LxD: Array, k_LxD: Array, v_LxD: Array, w_LxL: Array, sees_NxN: np.ndarray, size: int
) -> Array:
    """One head with no padding, where each block that a row does not see stands in as one key.

    w must be constant within each such cell.
    """
    q_LxD = q_LxD / np.sqrt(q_LxD.shape[1])
    block_L, typical_D = np.arange(len(q_LxD)) // size, q_LxD.mean(0)
    own_NxL = block_L == np.arange(len(sees_NxN))[:, None]
    typical_NxL = jnp.where(own_NxL, k_LxD @ typical_D, -jnp.inf)
    share_NxL = jax.nn.softmax(typical_NxL, axis=1)
    k_NxD, v_NxD = share_NxL @ k_LxD, share_NxL @ v_LxD
    # How far each key's logit lies from its block's, and that key's weight in the mean block.
    surplus_LxL = (q_LxD - typical_D) @ (k_LxD - k_NxD[block_L]).T
    weight_L = share_NxL.mean(0)
    damping_Lx1 = jnp.sqrt(1 + surplus_LxL**2 @ weight_L / 2)[:, None]
    shift_LxD = (surplus_LxL * weight_L) @ (v_LxD - v_NxD[block_L]) / damping_Lx1

    stand_in_LxN = jax.nn.logsumexp(typical_NxL, axis=1) + (q_LxD - typical_D) @ k_NxD.T
    stand_in_LxN += w_LxL[:, ::size] + 2 * (damping_Lx1 - 1)
    logits = jnp.concatenate([q_LxD @ k_LxD.T + w_LxL, stand_in_LxN], axis=1)
    counts = np.concatenate([sees_NxN[block_L][:, block_L], ~sees_NxN[block_L]], axis=1)
    p_LxL, p_LxN = jnp.split(jax.nn.softmax(logits, axis=1, where=counts), [len(k_LxD)], axis=1)
    return p_LxL @ v_LxD + p_LxN @ v_NxD + p_LxN.sum(1, keepdims=True) * shift_LxD
