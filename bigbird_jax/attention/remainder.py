"""The remainder: each block that a row does not attend to stands in as one key."""

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.graph import listed
from bigbird_jax.attention.head import Head
from bigbird_jax.attention.mixers import Partial


def attend_remainder(head: Head, picks_NxM: Array) -> Partial:
    """[N, T, ...]: each row's attention over the stand-ins of the blocks that it left out."""
    left_out_NxN = head.graph.open_NxN & ~listed(picks_NxM, len(head.mask))
    bias_NxN = head.pooled_bias() + jnp.log(jnp.maximum(head.mask.sum(1), 1))
    return jax.vmap(head.mixer, (0, None, None, 0, 0))(
        head.q, head.mean(head.k), head.mean(head.v), bias_NxN[:, None], left_out_NxN[:, None]
    )
