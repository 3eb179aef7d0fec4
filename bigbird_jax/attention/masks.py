"""Reads the mask that a caller gives to `attend`."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_BOOLEAN = "attend needs a boolean mask, True where a token may be seen: pass `mask == 0`."


class Masks(NamedTuple):
    """As the fields of `Problem`."""

    queries_BxT: Array
    keys_BxS: Array
    pairs: Array | None


def read_mask(mask: ArrayLike | None, shape: tuple[int, int, int, int], cross: bool) -> Masks:
    """`shape` is (batch, heads, queries, keys)."""
    batch, _, num_queries, num_keys = shape
    all_queries = jnp.ones((batch, num_queries), bool)
    if mask is None:
        return Masks(all_queries, jnp.ones((batch, num_keys), bool), None)
    mask = _as_boolean(mask)
    if mask.shape == (batch, num_keys):
        return Masks(all_queries if cross else mask, mask, None)
    if mask.ndim != 4 or any(n not in (1, m) for n, m in zip(mask.shape, shape, strict=True)):
        raise ValueError(
            f"mask must be {(batch, num_keys)}, or have 4 axes that broadcast to "
            f"[batch, heads, queries, keys] = {shape}, not {mask.shape}."
        )
    keys_BxS = jnp.broadcast_to(mask.any((1, 2)), (batch, num_keys))
    if mask.shape[1:3] == (1, 1):
        return Masks(all_queries, keys_BxS, None)
    pairs = jnp.broadcast_to(mask, (*mask.shape[:2], num_queries, num_keys))
    return Masks(all_queries & pairs.any((1, 3)), keys_BxS, pairs)


def _as_boolean(mask: ArrayLike) -> Array:
    """A mask of ones and zeros is as good as a boolean one. An additive mask means the opposite."""
    if not isinstance(mask, jax.core.Tracer):
        values = np.asarray(mask)
        if values.dtype != bool:
            _refuse_additive(values)
        return jnp.asarray(values.astype(bool))
    if jnp.issubdtype(mask.dtype, jnp.floating):
        # Under jit the values are known only when the program runs.
        jax.debug.callback(_refuse_additive_at_run_time, mask.min(), mask.max())
    return jnp.asarray(mask, bool)


def _refuse_additive(values: np.ndarray) -> None:
    if (values < 0).any():
        raise ValueError(f"This is an additive mask, since it holds {values.min()}. {_BOOLEAN}")
    if jnp.issubdtype(values.dtype, jnp.floating) and not values.any():
        raise ValueError(f"This looks like an additive mask, since it is all 0.0. {_BOOLEAN}")


def _refuse_additive_at_run_time(low: Array, high: Array) -> None:
    if float(low) < 0:
        _refuse_additive(np.asarray(low))
    # One device's share of a batch may rightly be all padding, so this cannot be an error.
    if float(high) == 0:
        warnings.warn(
            f"A mask of all 0.0 hides everything. Is it additive? {_BOOLEAN}", stacklevel=1
        )
