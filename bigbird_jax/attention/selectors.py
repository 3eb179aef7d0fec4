"""Selectors that pick a head's extra blocks in one go."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.head import Head

# Returns integer picks of shape [N, num_extra]. Picks that break the graph's rules are ignored.
Selector = Callable[[Head], Array]


def per_cell(draw: Callable[[Array], Array], key: Array, num_blocks: int) -> Array:
    """[N, N] draws that depend only on (key, i, j), and so not on the length or the padding."""

    def cell(i: Array, j: Array) -> Array:
        return draw(jax.random.fold_in(key, (i << 16) + j))

    block_N = jnp.arange(num_blocks, dtype=jnp.uint32)
    return jax.vmap(jax.vmap(cell, (None, 0)), (0, None))(block_N, block_N)


def random(head: Head) -> Array:
    """BigBird's choice: uniform over the blocks that a row may pick."""
    return head.best(per_cell(jax.random.uniform, head.key, len(head.mask)))
