"""Published BigBird's graphs: its table of random blocks, and what Hugging Face evaluates with.

Hugging Face's breaks three of our rules. Every "random" block is block 0, which therefore counts
several times. The last global block is that of the longest document in the batch. And a batch whose
longest document is short enough is fully connected.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from bigbird_jax.attention.graph import BlockPattern
from bigbird_jax.attention.head import Head

# The table is drawn for this many tokens, and points only into the first few of them.
TABLE_LENGTH, TABLE_REACH = 4096, 1024
# BigBird-large's layers and heads. Larger models and longer inputs go round the table again.
TABLE_LAYERS = TABLE_HEADS = 16


def table(head: Head) -> Array:
    """The blocks that published BigBird is trained with at 1,024, 3,072 and 4,096 tokens."""
    picks_YxHxNxM = jnp.asarray(_table(head.pattern.block_size, head.pattern.num_extra))
    picks_NxM = picks_YxHxNxM[head.layer % TABLE_LAYERS, head.index % TABLE_HEADS]
    return picks_NxM[(np.arange(len(head.mask)) - 1) % len(picks_NxM)]


@functools.cache
def _table(size: int, count: int) -> np.ndarray:
    """[layers, heads, rows from 1 on, count]. Each layer's number seeds one stream of shuffles."""
    reach = np.arange(1, TABLE_REACH // size)
    choices = [reach[abs(reach - row) > 1] for row in range(1, max(TABLE_LENGTH // size - 1, 2))]
    picks = np.full((TABLE_LAYERS, TABLE_HEADS, len(choices), count), -1, np.int32)
    for layer in range(TABLE_LAYERS):
        stream = np.random.RandomState(layer)
        for head, row in np.ndindex(picks.shape[1:3]):
            drawn = stream.permutation(choices[row])[:count]
            picks[layer, head, row, : len(drawn)] = drawn
    return picks


def huggingface(head: Head) -> Array:
    """Block 0 in every slot of every ordinary row."""
    ordinary_Nx1 = (head.graph.real_N & ~head.graph.is_global_N)[:, None]
    return jnp.where(ordinary_Nx1, jnp.zeros(head.pattern.num_extra, jnp.int32), -1)


def huggingface_padded(head: Head) -> Array:
    """The same, for inputs that Hugging Face is given padded to a fixed length."""
    return huggingface(head)


def breaks_rules(selector: object) -> bool:
    """Whether the selector is one of Hugging Face's, whose picks count as they are."""
    return selector is huggingface or selector is huggingface_padded


def extent(selector: object, mask_BxL: Array) -> Array | None:
    """[L]: the tokens that such a graph spans, padding included. None for any other graph."""
    if selector is huggingface_padded:
        return jnp.ones_like(mask_BxL[0])
    return mask_BxL.any(0) if selector is huggingface else None


def longest_dense(pattern: BlockPattern) -> int:
    """The most tokens at which Hugging Face still uses full attention."""
    return (pattern.num_global + pattern.num_window + 2 * pattern.num_extra) * pattern.block_size
