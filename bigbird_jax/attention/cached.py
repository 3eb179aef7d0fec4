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
from bigbird_jax.attention.backends.native import library
from bigbird_jax.attention.backends.native.operands import floats
from bigbird_jax.attention.bias import Bias, NoBias
from bigbird_jax.attention.mixers import Mixer, block_mixer
from bigbird_jax.attention.plugin import WithParams, for_head


class KVCache(NamedTuple):
    """The keys and values that every beam has written, as [B * H, L * K, D]."""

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


class Progress(NamedTuple):
    """Where a search stands."""

    position: Array
    origin_BxKxL: Array
    """The beam that wrote each of a beam's tokens, so that no key has to move when beams do."""
    live_B: Array
    """Which documents are still being summarized. The others' results may be anything."""


def empty_cache(size: tuple[int, ...], length: int, dtype: DTypeLike) -> KVCache:
    """Room for `length` calls of `attend_step` with a q of this size."""
    batch, beams, num_heads, head_dim = size
    empty = jnp.zeros((batch * num_heads, length * beams, head_dim), dtype)
    return KVCache(empty, empty)


def attend_step(
    q_BxKxHxD: Array,
    k_BxKxHxD: Array,
    v_BxKxHxD: Array,
    past: KVCache,
    progress: Progress,
    *,
    mixer: WithParams,
    bias: Bias | None,
    scale: float,
    native: bool,
) -> tuple[Array, KVCache]:
    """Each beam's next token over itself and its ancestors, [B, K, H, D]; and the cache with it.

    With `native`, the cache must be in float32.
    """
    position, origin_BxKxL, live_B = progress
    (batch, beams, num_heads, head_dim), length = q_BxKxHxD.shape, origin_BxKxL.shape[2]
    if native and block_mixer(mixer.plug_in).is_softmax_of_logits:
        q, k, v = (x.astype(jnp.float32) for x in (q_BxKxHxD, k_BxKxHxD, v_BxKxHxD))
        bias_Hx1xL = _row(bias, position, num_heads, length).astype(jnp.float32)
        bias_HxL = jnp.broadcast_to(bias_Hx1xL[:, 0], (num_heads, length))
        *cache, y = library.call(
            "attend_earlier",
            [
                live_B,
                jnp.int32(position),
                q * scale,
                k,
                v,
                jnp.int32(origin_BxKxL),
                bias_HxL,
                *past,
            ],
            [floats(*x.shape) for x in (*past, q)],
            in_place=2,
        )
        return y.astype(q_BxKxHxD.dtype), KVCache(*cache)

    def written(cache: Array, x_BxKxHxD: Array) -> Array:
        rows = jax.lax.collapse(x_BxKxHxD.swapaxes(1, 2), 0, 2).astype(cache.dtype)
        return jax.lax.dynamic_update_slice_in_dim(cache, rows, position * beams, 1)

    def ancestors(cache: Array) -> Array:
        """[B * K, H, L, D]."""
        if beams == 1:
            return cache.reshape(batch, num_heads, length, head_dim)
        slot_BxKx1xL = (jnp.arange(length) * beams + origin_BxKxL)[:, :, None]
        head_Bx1xHx1 = jnp.arange(len(cache)).reshape(batch, 1, num_heads, 1)
        own = cache.at[head_Bx1xHx1, slot_BxKx1xL].get(mode="promise_in_bounds")
        return jax.lax.collapse(own, 0, 2)

    past = KVCache(written(past.k, k_BxKxHxD), written(past.v, v_BxKxHxD))
    y = attend_cached(
        q_BxKxHxD.reshape(-1, 1, num_heads, head_dim),
        ancestors(past.k).swapaxes(2, 3),
        ancestors(past.v),
        jnp.broadcast_to(jnp.arange(length) <= position, (batch * beams, length)),
        position=position,
        mixer=mixer,
        bias=bias,
        scale=scale,
    )
    return y.reshape(q_BxKxHxD.shape), past


def _row(bias: Bias | None, position: ArrayLike, num_heads: int, num_keys: int) -> Array:
    """w for the query at `position`. Broadcasts to [H, 1, S]."""
    whole = NoBias() if bias is None else bias
    return jax.vmap(lambda h: whole.head(h).strip(jnp.asarray(position), 1, num_keys))(
        jnp.arange(num_heads)
    )
