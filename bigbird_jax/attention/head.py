"""One head of one document, cut into blocks: what selectors see and the block paths work on."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.bias import Bias
from bigbird_jax.attention.graph import BlockPattern, Graph, best_blocks, build_graph
from bigbird_jax.attention.mixers import (
    Mixer,
    Partial,
    Weight,
    merge_along,
    softmax,
)

T = TypeVar("T")
# (rows_N, their attention [N, T, ...], their listed blocks' weights [N, M, T, ...]) -> [N, ...]
Measure = Callable[[Array, Partial, Weight], T]

# One head of 4,096 tokens under the default pattern.
LOGITS_AT_ONCE = 2**21


def queries_at_once() -> int:
    """How many queries to take together when each sees every key."""
    return 256 if jax.default_backend() == "cpu" else 1024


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

    def gather(self, rows_N: Array, columns_NxM: Array) -> tuple[Array, Array, Array, Array]:
        """The keys, values, bias and visibility of each row's listed blocks, end to end."""
        k, v, bias_NxMxTxS, visible = self._gather_cells(rows_N, columns_NxM)
        k, v, visible = (jax.lax.collapse(x, 1, 3) for x in (k, v, visible))
        return k, v, side_by_side(bias_NxMxTxS), visible[:, None]

    def mix_rows(self, mixer: Mixer, rows_N: Array, columns_NxM: Array) -> Partial:
        """[N, T, ...]: each row's attention over all its listed blocks together."""
        return self.in_chunks(
            lambda rows, columns: jax.vmap(mixer)(self.q[rows], *self.gather(rows, columns)),
            rows_N,
            columns_NxM,
        )

    def mix_cells(self, mixer: Mixer, rows_N: Array, columns_NxM: Array) -> Partial:
        """[N, M, T, ...]: each row's attention over each of its listed blocks apart."""
        k, v, bias, visible = self._gather_cells(rows_N, columns_NxM)
        mix_row = jax.vmap(mixer, in_axes=(None, 0, 0, 0, 0))
        return jax.vmap(mix_row)(self.q[rows_N], k, v, bias, visible[:, :, None])

    def weigh_cells(
        self, mixer: Mixer, rows_N: Array, columns_NxM: Array, measure: Measure[T]
    ) -> tuple[Partial, T]:
        """`mix_rows`, and a measure of each listed block's weight in it."""

        def mix(rows_N: Array, columns_NxM: Array) -> tuple[Partial, T]:
            cells = self.mix_cells(mixer, rows_N, columns_NxM)
            total = merge_along(cells, axis=1)
            return total, measure(rows_N, total, Weight(*cells[1:]))

        return self.in_chunks(mix, rows_N, columns_NxM)

    def in_chunks(
        self, function: Callable[..., T], rows_N: Array, columns_NxM: Array, *more: Array
    ) -> T:
        """`function` of the rows; on a CPU, of as many at a time as its cache holds."""
        logits = columns_NxM.size * self.mask.shape[1] ** 2
        count = min(len(rows_N), -(-logits // LOGITS_AT_ONCE))
        if count < 2 or jax.default_backend() != "cpu":
            return function(rows_N, columns_NxM, *more)
        chunks = [to_blocks(x, -(-len(rows_N) // count)) for x in (rows_N, columns_NxM, *more)]
        results = jax.lax.map(jax.checkpoint(lambda x: function(*x), prevent_cse=False), chunks)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[: len(rows_N)], results)

    def everything(self, rows_N: Array) -> Array:
        """Lists all the blocks for each of these rows."""
        return jnp.tile(jnp.arange(len(self.mask), dtype=jnp.int32), (len(rows_N), 1))

    def _gather_cells(self, rows_N: Array, columns_NxM: Array) -> tuple[Array, Array, Array, Array]:
        index_NxM = jnp.maximum(columns_NxM, 0)
        visible_NxMxS = self.mask[index_NxM] & (columns_NxM >= 0)[:, :, None]
        bias = self.bias.tiles(rows_N, index_NxM, self.mask.shape[1])
        return self.k[index_NxM], self.v[index_NxM], bias, visible_NxMxS


def side_by_side(tiles_NxMxTxS: Array) -> Array:
    """[N, T, M * S]."""
    return jax.lax.collapse(tiles_NxMxTxS.swapaxes(1, 2), 2, 4)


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
    mixer: Mixer = dataclasses.field(default_factory=lambda: softmax)

    @classmethod
    def of(
        cls,
        q_LxD: Array,
        k_LxD: Array,
        v_LxD: Array,
        mask_L: Array,
        extent_L: Array,
        *,
        pattern: BlockPattern,
        **others: Any,
    ) -> Self:
        """The head of these tokens, with the graph laid over those in `extent_L`."""
        q, k, v, mask, extent = (
            to_blocks(x, pattern.block_size) for x in (q_LxD, k_LxD, v_LxD, mask_L, extent_L)
        )
        graph = build_graph(pattern, extent.any(1))
        return cls(q, k, v, mask, pattern=pattern, graph=graph, **others)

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
