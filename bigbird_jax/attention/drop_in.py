"""`attend` in the form that Flax's attention modules take."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from bigbird_jax.attention.api import attend, find_mixer
from bigbird_jax.attention.mixers import block_mixer
from bigbird_jax.attention.plugin import WithParams


def attention_fn(**options: Any) -> Callable[..., Array]:
    """A function for `nnx.MultiHeadAttention(..., attention_fn=...)`.

    Args:
        **options: Any keywords of `attend` but `mask`, which comes from the module's call.
    """
    inspect.signature(attend).bind(None, None, None, mask=None, **options)
    needs_position = any(options.get(name) for name in ("pattern", "bias", "causal"))
    mixer = find_mixer(WithParams.of(options.get("mixer", "softmax")).plug_in)
    needs_position |= not block_mixer(mixer).matches_queries_to_keys

    def function(
        query: Array,
        key: Array,
        value: Array,
        mask: Array | None = None,
        *,
        is_causal: bool = False,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        module: Any = None,
        dropout_rng: Any = None,
        broadcast_dropout: bool = True,
        precision: Any = None,
    ) -> Array:
        if dropout_rate > 0 and not deterministic:
            raise ValueError(
                "attend never holds the attention weights, so it cannot drop any out. "
                "Set dropout_rate=0."
            )
        if module is not None:
            raise ValueError(
                "attend never holds the attention weights, so sow_weights must be off."
            )
        if query.shape[-3] == 1 < key.shape[-3] and needs_position:
            raise ValueError(
                "With decode=True, Flax does not say where its one query lies, so pattern, bias, "
                "AFT and causal must be left out. attend_cached takes a position."
            )
        if mask is not None and mask.ndim == 2 and len(mask) not in (1, query.shape[-3]):
            raise ValueError(
                f"Flax reads a mask of {mask.shape} as [queries, keys]. For [batch, keys], pass "
                "mask[:, None, None]."
            )
        dtype = dtype or jnp.result_type(query, key, value)
        q, k, v = (x.reshape(-1, *x.shape[-3:]).astype(dtype) for x in (query, key, value))
        if mask is not None:
            mask = _with_one_batch_axis(mask, query.shape[:-3])
        chosen: dict[str, Any] = options | {"causal": True} if is_causal else options
        return attend(q, k, v, mask=mask, **chosen).output.reshape(query.shape)

    return function


def _with_one_batch_axis(mask: Array, batch_shape: tuple[int, ...]) -> Array:
    """Flax's mask broadcasts to [batch..., heads, queries, keys]."""
    inner = (1, 1, 1, *mask.shape)[-3:]
    if all(n == 1 for n in mask.shape[:-3]):
        return mask.reshape(1, *inner)
    return jnp.broadcast_to(mask, (*batch_shape, *inner)).reshape(-1, *inner)
