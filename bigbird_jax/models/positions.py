"""How a model tells positions apart: sinusoids, and T5's relative bias."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from bigbird_jax.attention import RelativeBias
from bigbird_jax.config import Architecture


def sinusoids(position_L: Array, width: int, halves: bool = False) -> Array:
    """[L, E]: Vaswani et al. 2017, section 3.5, with sines in the even channels.

    With `halves`, as in Pegasus, the sines come first and the cosines after them.
    """
    angle = position_L[:, None] / 10_000 ** (np.arange(0, width, 2, dtype=np.float32) / width)
    return jnp.stack([jnp.sin(angle), jnp.cos(angle)], axis=1 if halves else 2).reshape(-1, width)


def relative_buckets(num_buckets: int, max_distance: int, causal: bool) -> np.ndarray:
    """T5's bucket for each s - t, from -reach to reach, beyond which it no longer changes."""
    distance = np.arange(-max_distance, max_distance + 1)
    side = num_buckets if causal else num_buckets // 2
    size = np.maximum(-distance, 0) if causal else abs(distance)
    exact = side // 2
    # In float32, as T5 does it: rounding decides the bucket of some distances.
    share = np.log(np.maximum(size, 1).astype(np.float32) / exact) / float(
        np.log(max_distance / exact)
    )
    spaced = np.minimum(exact + (share * (side - exact)).astype(int), side - 1)
    bucket = np.where(size < exact, size, spaced) + (0 if causal else side * (distance > 0))
    spare = int(np.argmax(bucket != bucket[0])) - 1
    return bucket[spare : len(bucket) - spare]


class BucketedBias(nnx.Module):
    """T5's bias (Raffel et al. 2020, section 2.1): a number for each head and range of distance."""

    def __init__(self, shape: Architecture, causal: bool) -> None:
        self.max_distance, self.causal = shape.relative_distance, causal
        self.table = nnx.Param(jnp.zeros((shape.relative_buckets, shape.num_heads)))

    def __call__(self) -> RelativeBias:
        table = self.table[...]
        return RelativeBias(table[relative_buckets(len(table), self.max_distance, self.causal)].T)
