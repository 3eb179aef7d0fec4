"""Attention for one decoding step, over keys and values that were stored earlier."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bigbird_jax.attention.api import find_mixer
from bigbird_jax.attention.bias import Bias, NoBias
from bigbird_jax.attention.mixers import Mixer, aft


def attend_cached(
    q_BxTxHxD: Array,
    k_BxHxDxS: Array,
    v_BxHxSxD: Array,
    visible_BxS: Array,
    *,
    position: ArrayLike = 0,
    mixer: str | Mixer = "softmax",
    bias: Bias | None = None,
    scale: float | None = None,
) -> Array:
    """[B, T, H, D], in q's type: T queries, all at `position`, over a cache.

    The keys are stored transposed, as q @ k.T reads them, or each token would copy them all.
    """
    mix = find_mixer(mixer)
    _, num_heads, num_keys, head_dim = v_BxHxSxD.shape
    bias_ = NoBias() if bias is None else bias
    bias_Hx1xS = jax.vmap(lambda h: bias_.head(h).strip(jnp.asarray(position), 1, num_keys))(
        jnp.arange(num_heads)
    )
    scale = 1 if mix is aft else head_dim**-0.5 if scale is None else scale
    wide = jnp.promote_types(q_BxTxHxD.dtype, jnp.float32)
    over_heads = jax.vmap(lambda *args: mix(*args).output(), (1, 0, 0, 0, None), out_axes=1)
    return jax.vmap(over_heads, (0, 0, 0, None, 0))(
        q_BxTxHxD.astype(wide) * scale,
        k_BxHxDxS.swapaxes(2, 3).astype(wide),
        v_BxHxSxD.astype(wide),
        bias_Hx1xS,
        visible_BxS[:, None],
    ).astype(q_BxTxHxD.dtype)
