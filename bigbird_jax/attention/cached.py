"""Attention for one decoding step, over keys and values that were stored earlier.

K counts beams here.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from bigbird_jax.attention.api import find_mixer, query_scale
from bigbird_jax.attention.bias import Bias, NoBias
from bigbird_jax.attention.mixers import Mixer, block_mixer, stable_exp
from bigbird_jax.attention.panels import Panels
from bigbird_jax.attention.plugin import WithParams, for_head


class Memory(NamedTuple):
    """The encoder's output as one cross-attention sublayer reads it, for every beam and token."""

    k_BxHxDxS: Panels
    v_BxHxSxD: Panels
    mask_BxS: Array


class KVCache(NamedTuple):
    """The keys and values that every beam has written, as [B * H, L * K, D].

    Softmax's keys are transposed. Any reshaping between a write and a product would make XLA copy
    the whole array for each token.
    """

    k: Array
    v: Array


def attend_cached(
    q_BxTxHxD: Array,
    k_BxHxDxS: Array,
    v_BxHxSxD: Array,
    visible_BxS: Array,
    *,
    position: ArrayLike = 0,
    mixer: str | Mixer | WithParams = "softmax",
    bias: Bias | None = None,
    scale: float | None = None,
) -> Array:
    """[B, T, H, D], in q's type: T queries, all at `position`, over a cache, by any mixer."""
    mixer, params = WithParams.of(mixer)
    mix = find_mixer(mixer)
    _, num_heads, num_keys, head_dim = v_BxHxSxD.shape
    scale = query_scale(mix, scale, head_dim)
    wide = jnp.promote_types(q_BxTxHxD.dtype, jnp.float32)

    def of_head(index: Array, *arguments: Array) -> Array:
        return for_head(mix, params, index)(*arguments).output()

    over_heads = jax.vmap(of_head, (0, 1, 0, 0, 0, None), out_axes=1)
    # A bias that the rows shared would make AFT transpose them all into one product.
    bias_Hx1xS = _row(bias, position, num_heads, num_keys)
    return jax.vmap(functools.partial(over_heads, jnp.arange(num_heads)))(
        q_BxTxHxD.astype(wide) * scale,
        k_BxHxDxS.swapaxes(2, 3).astype(wide),
        v_BxHxSxD.astype(wide),
        jnp.broadcast_to(bias_Hx1xS, (len(visible_BxS), *bias_Hx1xS.shape)),
        visible_BxS[:, None],
    ).astype(q_BxTxHxD.dtype)


def attend_memory(q_BxKxHxD: Array, memory: Memory, scale: float) -> Array:
    """Softmax attention of each beam's query over its document's memory."""
    logits_BxHxKxS = memory.k_BxHxDxS.multiply_left(q_BxKxHxD.swapaxes(1, 2)) * scale
    y_BxHxKxD = _softmax_mean(logits_BxHxKxS, memory.mask_BxS[:, None, None], memory.v_BxHxSxD)
    return y_BxHxKxD.swapaxes(1, 2).astype(q_BxKxHxD.dtype)


def empty_cache(
    size: tuple[int, ...], length: int, mixer: str | Mixer | WithParams, dtype: DTypeLike
) -> KVCache:
    """Room for `length` calls of `attend_step` with a q of this size."""
    batch, beams, num_heads, head_dim = size
    empty = jnp.zeros((batch * num_heads, length * beams, head_dim), dtype)
    return KVCache(empty.swapaxes(1, 2) if _is_softmax(mixer) else empty, empty)


def attend_step(
    q_BxKxHxD: Array,
    k_BxKxHxD: Array,
    v_BxKxHxD: Array,
    past: KVCache,
    origin_BxKxL: Array,
    position: Array,
    *,
    mixer: str | Mixer | WithParams,
    bias: Bias | None,
    scale: float,
) -> tuple[Array, KVCache]:
    """Each beam's token at `position`, over itself and its ancestors; and the past with it added.

    `origin_BxKxL` names the beam that wrote each of a beam's tokens, so that no key or value has
    to move when beams change places.
    """
    batch, beams, num_heads, head_dim = q_BxKxHxD.shape
    length = origin_BxKxL.shape[2]
    q, k, v = (jax.lax.collapse(x.swapaxes(1, 2), 0, 2) for x in (q_BxKxHxD, k_BxKxHxD, v_BxKxHxD))
    write, start = jax.lax.dynamic_update_slice_in_dim, position * beams
    is_past_L = jnp.arange(length) <= position

    if _is_softmax(mixer):
        past = KVCache(write(past.k, k.swapaxes(1, 2), start, 2), write(past.v, v, start, 1))
        # Scoring every beam's keys and hiding the others' costs less than gathering one's own.
        logits = jnp.matmul(q, past.k, preferred_element_type=jnp.float32) * scale
        bias_Hx1xL = jnp.broadcast_to(
            _row(bias, position, num_heads, length), (num_heads, 1, length)
        )
        logits += jnp.tile(bias_Hx1xL.repeat(beams, 2), (batch, 1, 1))
        own_BxKxLxK = (origin_BxKxL[..., None] == jnp.arange(beams)) & is_past_L[:, None]
        visible = jax.lax.collapse(own_BxKxLxK, 2).repeat(num_heads, 0)
        y = _softmax_mean(logits, visible, Panels(past.v))
        return y.reshape(batch, num_heads, beams, -1).swapaxes(1, 2).astype(q.dtype), past

    def ancestors(x: Array) -> Array:
        slot_BxKxL = jnp.arange(length) * beams + origin_BxKxL
        row_Bx1xH = jnp.arange(len(x)).reshape(batch, 1, num_heads)
        own = x.at[row_Bx1xH[..., None], slot_BxKxL[:, :, None]].get(mode="promise_in_bounds")
        return jax.lax.collapse(own, 0, 2)

    past = KVCache(write(past.k, k, start, 1), write(past.v, v, start, 1))
    y = attend_cached(
        q_BxKxHxD.reshape(-1, 1, num_heads, head_dim),
        ancestors(past.k).swapaxes(2, 3),
        ancestors(past.v),
        jnp.broadcast_to(is_past_L, (batch * beams, length)),
        position=position,
        mixer=mixer,
        bias=bias,
        scale=scale,
    )
    return y.reshape(q_BxKxHxD.shape), past


def _is_softmax(mixer: str | Mixer | WithParams) -> bool:
    return block_mixer(find_mixer(WithParams.of(mixer).plug_in)).is_softmax_of_logits


def _row(bias: Bias | None, position: ArrayLike, num_heads: int, num_keys: int) -> Array:
    """w for the query at `position`. Broadcasts to [H, 1, S]."""
    whole = NoBias() if bias is None else bias
    return jax.vmap(lambda h: whole.head(h).strip(jnp.asarray(position), 1, num_keys))(
        jnp.arange(num_heads)
    )


def _softmax_mean(logits_KxS: Array, visible_KxS: Array, v_SxD: Panels) -> Array:
    """In float32, with the product in v's type. 0 where no key is visible."""
    weight_KxS, _ = stable_exp(logits_KxS, visible_KxS, axis=-1)
    # The largest weight is 1, so only an empty row sums to less.
    return v_SxD.multiply_left(weight_KxS) / jnp.maximum(weight_KxS.sum(-1, keepdims=True), 1)
