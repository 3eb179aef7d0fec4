"""The causal attention of T-D and T-DMCA (Liu et al. 2018, section 4.2.4).

A layer's kind is L (local), M (memory-compressed) or F (full). A key is named by the place of its
last token, so one rule, `visible`, serves whole sequences and single decoding steps alike.
"""

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.api import attend
from bigbird_jax.attention.blocks import queries_at_once, to_blocks
from bigbird_jax.attention.mixers import softmax
from bigbird_jax.attention.mixers.softmax_kernel import softmax_attention
from bigbird_jax.config.schema import DmcaConfig


def stride(kind: str, config: DmcaConfig) -> int:
    """The tokens in one key of a layer of this kind."""
    return config.compression if kind == "M" else 1


def key_places(kind: str, config: DmcaConfig, count: int) -> Array:
    """[count]: for each of the first keys, the place of the last token in it."""
    return (jnp.arange(count) + 1) * stride(kind, config) - 1


def visible(kind: str, config: DmcaConfig, query_T: Array, key_S: Array) -> Array:
    """[T, S]: whether the query at each place sees the key that ends at each place."""
    is_key_S = (key_S + 1) % stride(kind, config) == 0
    seen_TxS = is_key_S & (key_S <= query_T[:, None])
    if kind == "L":
        seen_TxS &= key_S // config.block_size == query_T[:, None] // config.block_size
    return seen_TxS


def attend_unfused(q_TxHxD: Array, k_SxHxD: Array, v_SxHxD: Array, visible_TxS: Array) -> Array:
    """The plain reference, which holds every weight. It gives 0 to a query that sees no key."""

    def one_head(q: Array, k: Array, v: Array) -> Array:
        return softmax(q * q.shape[-1] ** -0.5, k, v, jnp.zeros((1, 1)), visible_TxS).output()

    wide = (x.astype(jnp.float32) for x in (q_TxHxD, k_SxHxD, v_SxHxD))
    return jax.vmap(one_head, 1, 1)(*wide).astype(q_TxHxD.dtype)


def attend_causally(
    kind: str, config: DmcaConfig, q_BxTxHxD: Array, k_BxSxHxD: Array, v_BxSxHxD: Array
) -> Array:
    """[B, T, H, D]: a whole sequence's attention. For M, k and v are compressed already."""
    arrays, length = (q_BxTxHxD, k_BxSxHxD, v_BxSxHxD), q_BxTxHxD.shape[1]
    if config.unfused:
        key_S = key_places(kind, config, k_BxSxHxD.shape[1])
        visible_TxS = visible(kind, config, jnp.arange(length), key_S)
        return jax.vmap(attend_unfused, (0, 0, 0, None))(*arrays, visible_TxS)
    if kind == "M":
        return jax.vmap(lambda *qkv: _attend_compressed(config, *qkv))(*arrays)
    if kind == "F" or length <= config.block_size:
        return attend(*arrays, causal=True).output
    split = jax.vmap(lambda x: to_blocks(x, config.block_size))
    output = attend(*(jax.lax.collapse(split(x), 0, 2) for x in arrays), causal=True).output
    return output.reshape(len(q_BxTxHxD), -1, *output.shape[2:])[:, :length]


def _attend_compressed(config: DmcaConfig, q_TxHxD: Array, k_SxHxD: Array, v_SxHxD: Array) -> Array:
    """[T, H, D]. It takes a few queries at a time, so that memory is linear in the length."""
    length, num_heads, head_dim = q_TxHxD.shape
    size, key_S = min(length, queries_at_once()), key_places("M", config, len(k_SxHxD))
    q, k, v = (x.astype(jnp.float32) for x in (q_TxHxD, k_SxHxD, v_SxHxD))
    k_HxSxD, v_HxSxD = k.swapaxes(0, 1), v.swapaxes(0, 1)

    def attend_chunk(chunk: tuple[Array, Array]) -> Array:
        q_CxHxD, query_C = chunk
        bias_CxS = jnp.where(visible("M", config, query_C, key_S), 0, -jnp.inf).astype(k.dtype)
        bias_HxCxS = jnp.broadcast_to(bias_CxS, (num_heads, *bias_CxS.shape))
        q_HxCxD = q_CxHxD.swapaxes(0, 1) * head_dim**-0.5
        return softmax_attention(None, q_HxCxD, k_HxSxD, v_HxSxD, bias_HxCxS).swapaxes(0, 1)

    chunks = to_blocks(q, size), to_blocks(jnp.arange(length), size)
    output = jax.lax.map(jax.checkpoint(attend_chunk, prevent_cse=False), chunks)
    return jax.lax.collapse(output, 0, 2)[:length].astype(q_TxHxD.dtype)
