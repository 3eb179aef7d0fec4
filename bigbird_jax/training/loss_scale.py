"""Dynamic loss scaling for float16 (Micikevicius et al. 2018, section 3.2)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

FIRST_SCALE = 2.0**12
# The scale doubles after this many steps without an overflow.
PATIENCE = 200


class Scaled(NamedTuple):
    """An optimiser's state, and the factor that keeps small gradients from rounding to 0."""

    inner: Any
    scale: Array
    calm_steps: Array


def start(inner: Any) -> Scaled:
    """The state before the first step."""
    return Scaled(inner, jnp.float32(FIRST_SCALE), jnp.int32(0))


def settle(
    old: Scaled, inner: Any, old_params: Any, params: Any, overflowed: Array
) -> tuple[Any, Scaled]:
    """The step's weights and state. After an overflow: the old ones, with half the scale."""
    params, inner = jax.tree.map(
        lambda a, b: jnp.where(overflowed, a, b), (old_params, old.inner), (params, inner)
    )
    calm_steps = jnp.where(overflowed, 0, old.calm_steps + 1)
    factor = jnp.where(overflowed, 0.5, jnp.where(calm_steps == PATIENCE, 2, 1))
    return params, Scaled(inner, old.scale * factor, calm_steps % PATIENCE)
