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


def longest_dense(pattern: BlockPattern) -> int:
    """The most tokens at which Hugging Face still uses full attention."""
    return (pattern.num_global + pattern.num_window + 2 * pattern.num_extra) * pattern.block_size
