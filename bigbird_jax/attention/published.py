"""The graph that Hugging Face's BigBird computes in evaluation, to reproduce its outputs.

It breaks three of our rules. Every "random" block is block 0, which therefore counts several times.
The last global block is that of the longest document in the batch. And a batch whose longest
document is short enough is fully connected.
"""

import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.graph import BlockPattern
from bigbird_jax.attention.head import Head


def huggingface(head: Head) -> Array:
    """Block 0 in every slot of every ordinary row."""
    ordinary_Nx1 = (head.graph.real_N & ~head.graph.is_global_N)[:, None]
    return jnp.where(ordinary_Nx1, jnp.zeros(head.pattern.num_extra, jnp.int32), -1)


def huggingface_padded(head: Head) -> Array:
    """The same, for inputs that Hugging Face is given padded to a fixed length."""
    return huggingface(head)


def extent(selector: object, mask_BxL: Array) -> Array | None:
    """[L]: the tokens that such a graph spans, padding included. None for any other graph."""
    if selector is huggingface_padded:
        return jnp.ones_like(mask_BxL[0])
    return mask_BxL.any(0) if selector is huggingface else None


def longest_dense(pattern: BlockPattern) -> int:
    """The most tokens at which Hugging Face still uses full attention."""
    return (pattern.num_global + pattern.num_window + 2 * pattern.num_extra) * pattern.block_size
