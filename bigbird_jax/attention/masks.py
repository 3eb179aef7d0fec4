"""Reads the mask that a caller gives to `attend`."""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_BOOLEAN = "attend needs a boolean mask, True where a token may be seen: pass `mask == 0`."


class Masks(NamedTuple):
    """Which queries and keys are real, and which pairs are visible, if that needs saying."""

    queries_BxT: Array
    keys_BxS: Array
    pairs: Array | None
    """[B or 1, H or 1, T, S]."""


def read_mask(mask: ArrayLike | None, shape: tuple[int, int, int, int], cross: bool) -> Masks:
    """The parts of a mask for logits of this `shape`: (batch, heads, queries, keys)."""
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


def warn_if_triangular(pairs: Array) -> None:
    """For a call whose picks read later tokens, which such a mask is meant to hide."""

    def warn(is_triangular: Array) -> None:
        if is_triangular:
            warnings.warn(
                "This mask hides later tokens from attention, but the selector still reads them. "
                "Pass causal=True, or is_causal=True to a Flax module.",
                stacklevel=1,
            )

    jax.debug.callback(warn, jnp.tril(pairs, -1).any() & ~jnp.triu(pairs, 1).any())


def _as_boolean(given: ArrayLike) -> Array:
    """A mask of ones and zeros is as good as a boolean one. An additive mask means the opposite."""
    # This keeps a constant mask concrete under jit, so that it can be checked at once.
    with jax.ensure_compile_time_eval():
        mask = jnp.asarray(given)
    if mask.dtype == bool or not mask.size:
        return mask.astype(bool)
    if isinstance(mask, jax.core.Tracer):
        jax.debug.callback(functools.partial(_refuse_additive, whole=False), mask.min(), mask.max())
    else:
        _refuse_additive(np.asarray(mask).min(), np.asarray(mask).max(), whole=True)
    return mask.astype(bool)


def _refuse_additive(lowest: Array, highest: Array, whole: bool) -> None:
    """Unless it is `whole`, this may be one device's share of a batch, and rightly all padding."""
    if float(lowest) < 0:
        raise ValueError(f"This is an additive mask, since it holds {lowest}. {_BOOLEAN}")
    if float(highest) == 0 and jnp.issubdtype(highest.dtype, jnp.floating):
        message = f"This looks like an additive mask, since it is all 0.0. {_BOOLEAN}"
        if whole:
            raise ValueError(message)
        warnings.warn(message, stacklevel=1)
