"""What attention asks of a mixer, and the answers that follow from its one function alone."""

import abc
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.blocks import Blocks, Measure, T, Tokens, queries_at_once, to_blocks
from bigbird_jax.attention.derivatives import Kernel
from bigbird_jax.attention.mixers.priors import Prior, softmax_prior
from bigbird_jax.attention.mixers.remainder import attend_stand_ins
from bigbird_jax.attention.partial import Partial, Weight

if TYPE_CHECKING:
    from bigbird_jax.attention.head import Head

# (q_TxD, k_SxD, v_SxD, bias, visible) -> Partial. `bias` broadcasts to [T, S]. `visible` is
# [1, S] where all the queries see the same keys, and otherwise [T, S].
Mixer = Callable[[Array, Array, Array, Array, Array], Partial]


class BlockMixer(abc.ABC):
    """A mixer with its ways of working over one head's blocks, in plain JAX.

    Only the call is needed. A subclass overrides what it can do better. Where `columns_NxM` is
    None, the rows see every block. `fused` is a back end's kernel for softmax, which others ignore.
    """

    matches_queries_to_keys = True
    """Whether a key's weight depends on q . k. Then q is scaled, and may be another sequence's."""
    is_softmax_of_logits = False
    """Whether it is softmax(q k' + w) v, which decoding and other libraries have kernels for."""

    @abc.abstractmethod
    def __call__(
        self, q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array
    ) -> Partial:
        """As any `Mixer`."""

    def rows(self, blocks: Blocks, rows_N: Array, columns_NxM: Array) -> Partial:
        """[N, T, ...]: each row's attention over its listed blocks."""
        return blocks.mix_rows(self, rows_N, columns_NxM)

    def output(
        self, blocks: Blocks, rows_N: Array, columns_NxM: Array | None, fused: Kernel | None
    ) -> Array:
        """[N, T, D]: the same, where nothing more is to be merged with it."""
        return self.rows(blocks, rows_N, blocks.or_everything(rows_N, columns_NxM)).output()

    def weigh(
        self, blocks: Blocks, rows_N: Array, columns_NxM: Array | None, measure: Measure[T]
    ) -> tuple[Partial, T]:
        """`rows`, and a measure of each listed block's weight in it."""
        return blocks.weigh_cells(self, rows_N, blocks.or_everything(rows_N, columns_NxM), measure)

    def dense(self, tokens: Tokens, fused: Kernel | None) -> Array:
        """[T or more, D]: every query over every key, in memory that grows linearly."""
        return in_query_chunks(tokens, queries_at_once(), lambda *x: self(*x).output())

    def remainder(self, blocks: Blocks, left_out_NxN: Array) -> Partial:
        """[N, T, ...]: each row's attention over one stand-in key for each block it leaves out."""
        log_count_N = jnp.log(jnp.maximum(blocks.mask.sum(1), 1))
        k_NxD, v_NxD = blocks.mean(blocks.k), blocks.mean(blocks.v)
        return attend_stand_ins(self, blocks, left_out_NxN, k_NxD, v_NxD, log_count_N)

    def prior(self, head: "Head", fixed: Weight) -> Prior:
        """What to expect of each cell, given each row's weight on its window and global blocks."""
        return softmax_prior(head, head.backend.logit_moments(head))

    def ranking_queries(self, blocks: Blocks) -> Array:
        """[N, T, D]: the vectors whose product with a key says how much weight that key gets."""
        return blocks.q


@dataclasses.dataclass(frozen=True)
class _FunctionMixer(BlockMixer):
    function: Mixer

    def __call__(
        self, q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array
    ) -> Partial:
        return self.function(q_TxD, k_SxD, v_SxD, bias, visible)


def block_mixer(mixer: Mixer) -> BlockMixer:
    """The mixer itself, or a bare function with the default ways of working over blocks."""
    return mixer if isinstance(mixer, BlockMixer) else _FunctionMixer(mixer)


def in_query_chunks(tokens: Tokens, most: int, attend: Callable[..., Array]) -> Array:
    """Applies `attend`, which takes a mixer's arguments, to at most `most` queries at a time."""
    length, num_keys = len(tokens.q), len(tokens.k)
    num_chunks = -(-length // most)
    size = -(-length // num_chunks)
    columns_1xM = jnp.arange(-(-num_keys // size))[None]

    def attend_chunk(row: Array, chunk_TxD: Array, pairs_TxS: Array | None) -> Array:
        visible = tokens.mask[None] if pairs_TxS is None else tokens.mask & pairs_TxS
        if tokens.causal:
            visible &= jnp.arange(num_keys) <= row * size + jnp.arange(size)[:, None]
        # Whole tiles: XLA would fuse a strip's index arithmetic into exp, and not vectorise it.
        bias_TxMxS = tokens.bias.tiles(row[None], columns_1xM, size)[0].swapaxes(0, 1)
        bias_TxS = jax.lax.collapse(bias_TxMxS, 1)[:, :num_keys]
        return attend(chunk_TxD, tokens.k, tokens.v, bias_TxS, visible)

    if num_chunks == 1:
        return attend_chunk(jnp.int32(0), tokens.q, tokens.pairs)
    chunks = jax.tree.map(lambda x: to_blocks(x, size), (tokens.q, tokens.pairs))
    step = jax.checkpoint(lambda x: attend_chunk(*x), prevent_cse=False)
    return jax.lax.collapse(jax.lax.map(step, (jnp.arange(num_chunks), *chunks)), 0, 2)
