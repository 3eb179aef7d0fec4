"""Attention as the equations have it: dense, slow, and sharing no code with the fast paths.

The tests run it in float64. Use it to check a selector or a bias of your own.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bigbird_jax.attention.bias import Bias, FactorisedBias, RelativeBias
from bigbird_jax.attention.graph import BlockPattern


def block_graph(pattern: BlockPattern, num_real: int, extra_NxM: np.ndarray) -> np.ndarray:
    """[N, N]: whether block i sees block j, in a document of `num_real` real blocks."""
    real = list(range(num_real))
    from_each_end = [block for pair in zip(real, reversed(real), strict=True) for block in pair]
    is_global = set(from_each_end[: min(pattern.num_global, num_real)])
    sees_NxN = np.zeros((len(extra_NxM), len(extra_NxM)), bool)
    for i in real:
        for j in real:
            in_window = abs(i - j) <= pattern.num_window // 2
            sees_NxN[i, j] = in_window or i in is_global or j in is_global or j in extra_NxM[i]
    return sees_NxN


def connections(
    mask_BxL: np.ndarray, pattern: BlockPattern | None, extra: np.ndarray, causal: bool = False
) -> np.ndarray:
    """[B, H, L, L]: whether token t sees token s, given the picks that `attend` returned."""
    length = mask_BxL.shape[1]
    sees = np.repeat(mask_BxL[:, None, :, None] & mask_BxL[:, None, None, :], extra.shape[1], 1)
    if pattern is not None:
        block_L = np.arange(length) // pattern.block_size
        for b, h in np.ndindex(extra.shape[:2]):
            num_real = len(set(block_L[mask_BxL[b]]))
            sees[b, h] &= block_graph(pattern, num_real, extra[b, h])[block_L][:, block_L]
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
