"""One head of one document, cut into blocks: what selectors see and the block paths work on."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.bias import Bias
from bigbird_jax.attention.graph import BlockPattern, Graph, best_blocks
from bigbird_jax.attention.mixers import Mixer, Partial


def to_blocks(x: Array, size: int) -> Array:
    """[L, ...] -> [N, size, ...], filled out with zeros."""
    padded = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(-1, size, *x.shape[1:])


@dataclasses.dataclass(frozen=True)
class Blocks:
    """One head's inputs. `q`, `k` and `v` are [N, block_size, D], and 0 at padding."""

    q: Array
    k: Array
    v: Array
    mask: Array
    """[N, block_size], True on real tokens."""
    bias: Bias

    def mix_rows(self, mixer: Mixer, rows_N: Array, columns_NxM: Array) -> Partial:
        """[N, T, ...]: each row's attention over all its listed blocks together."""
        k, v, bias_NxMxTxS, visible = self._gather(rows_N, columns_NxM)
        k, v, visible = (jax.lax.collapse(x, 1, 3) for x in (k, v, visible))
        bias_NxTxS = jax.lax.collapse(bias_NxMxTxS.swapaxes(1, 2), 2, 4)
        return jax.vmap(mixer)(self.q[rows_N], k, v, bias_NxTxS, visible[:, None])

    def mix_cells(self, mixer: Mixer, rows_N: Array, columns_NxM: Array) -> Partial:
        """[N, M, T, ...]: each row's attention over each of its listed blocks apart."""
        k, v, bias, visible = self._gather(rows_N, columns_NxM)
        mix_row = jax.vmap(mixer, in_axes=(None, 0, 0, 0, 0))
        return jax.vmap(mix_row)(self.q[rows_N], k, v, bias, visible[:, :, None])

    def _gather(self, rows_N: Array, columns_NxM: Array) -> tuple[Array, Array, Array, Array]:
        index_NxM = jnp.maximum(columns_NxM, 0)
        visible_NxMxS = self.mask[index_NxM] & (columns_NxM >= 0)[:, :, None]
        bias = self.bias.tiles(rows_N, index_NxM, self.mask.shape[1])
        return self.k[index_NxM], self.v[index_NxM], bias, visible_NxMxS


@dataclasses.dataclass(frozen=True)
class Head(Blocks):
    """What a selector receives. For every mixer but AFT, `q` is already scaled."""

    pattern: BlockPattern
    graph: Graph
    layer: Array
    index: Array
    """Which head this is."""
    key: Array
    """A random key that depends only on the seed, the layer and the head."""

    def mean(self, x_NxTxD: Array) -> Array:
        """[N, D]: each block's mean over its real tokens."""
        count_Nx1 = jnp.maximum(self.mask.sum(1, keepdims=True), 1)
        return jnp.where(self.mask[:, :, None], x_NxTxD, 0).sum(1) / count_Nx1

    def pooled_bias(self) -> Array:
        """[N, N]: the mean position bias between each two blocks."""
        return self.bias.pooled(*self.mask.shape)

    def best(self, score_NxN: Array) -> Array:
        """[N, num_extra]: each row's highest-scoring blocks among those it may pick."""
        return best_blocks(score_NxN, self.graph.open_NxN, self.pattern.num_extra)
