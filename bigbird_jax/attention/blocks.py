"""One head of one document, whole and cut into blocks: what the mixers work on in plain JAX.

A *row* is a block of T queries, a *column* is a block of S keys, and a *cell* is one of each.
`columns_NxM` lists the M columns that each of the N rows sees, with -1 in an empty slot.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.bias import Bias
from bigbird_jax.attention.partial import Partial, Weight, merge_along

T = TypeVar("T")
# (rows_N, their attention [N, T, ...], their listed blocks' weights [N, M, T, ...]) -> [N, ...]
Measure = Callable[[Array, Partial, Weight], T]
# A mixer: (q, k, v, bias, visible) -> Partial
Mix = Callable[..., Partial]

# One head of 4,096 tokens under the default pattern.
LOGITS_AT_ONCE = 2**21


def queries_at_once() -> int:
    """How many queries to take together when each sees every key."""
    return 256 if jax.default_backend() == "cpu" else 1024


def pad_to_multiple(x: Array, size: int, axis: int) -> Array:
    """x with zeros after it, up to a multiple of `size` along the axis."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % size
    return jnp.pad(x, widths)


def to_blocks(x: Array, size: int) -> Array:
    """[L, ...] -> [N, size, ...], filled out with zeros."""
    return pad_to_multiple(x, size, axis=0).reshape(-1, size, *x.shape[1:])


@dataclasses.dataclass(frozen=True)
class Blocks:
    """One head's inputs. `q`, `k` and `v` are [N, block_size, D], and 0 at padding."""

    q: Array
    k: Array
    v: Array
    mask: Array
    """[N, block_size], True on real tokens."""
    bias: Bias
    causal: bool = dataclasses.field(default=False, kw_only=True)
    """Whether later keys are hidden."""
    pairs: Array | None = dataclasses.field(default=None, kw_only=True)
    """[N, N, T, S]: whether a query may see a key, where `mask` and `causal` do not say it all."""

    def mean(self, x_NxTxD: Array) -> Array:
        """[N, D]: each block's mean over its real tokens."""
        count_Nx1 = jnp.maximum(self.mask.sum(1, keepdims=True), 1)
        return jnp.where(self.mask[:, :, None], x_NxTxD, 0).sum(1) / count_Nx1

    def pooled_bias(self) -> Array:
        """[N, N]: the mean position bias between each two blocks."""
        return self.bias.pooled(*self.mask.shape)

    def gather(self, rows_N: Array, columns_NxM: Array) -> tuple[Array, Array, Array, Array]:
        """Each row's listed blocks, end to end: k and v [N, M * S, D], the bias and visibility."""
        k, v, bias, visible = self._gather_cells(rows_N, columns_NxM)
        k, v = (jax.lax.collapse(x, 1, 3) for x in (k, v))
        return k, v, side_by_side(bias), side_by_side(visible)

    def mix_rows(self, mixer: Mix, rows_N: Array, columns_NxM: Array) -> Partial:
        """[N, T, ...]: each row's attention over all its listed blocks together."""
        return self.in_chunks(
            lambda rows, columns: jax.vmap(mixer)(self.q[rows], *self.gather(rows, columns)),
            rows_N,
            columns_NxM,
        )

    def mix_cells(self, mixer: Mix, rows_N: Array, columns_NxM: Array) -> Partial:
        """[N, M, T, ...]: each row's attention over each of its listed blocks apart."""
        k, v, bias, visible = self._gather_cells(rows_N, columns_NxM)
        mix_row = jax.vmap(mixer, in_axes=(None, 0, 0, 0, 0))
        return jax.vmap(mix_row)(self.q[rows_N], k, v, bias, visible)

    def weigh_cells(
        self, mixer: Mix, rows_N: Array, columns_NxM: Array, measure: Measure[T]
    ) -> tuple[Partial, T]:
        """`mix_rows`, and a measure of each listed block's weight in it."""

        def mix(rows_N: Array, columns_NxM: Array) -> tuple[Partial, T]:
            cells = self.mix_cells(mixer, rows_N, columns_NxM)
            total = merge_along(cells, axis=1)
            return total, measure(rows_N, total, cells.weight())

        return self.in_chunks(mix, rows_N, columns_NxM)

    def in_chunks(
        self, function: Callable[..., T], rows_N: Array, columns_NxM: Array, *more: Array
    ) -> T:
        """`function` of the rows; on a CPU, of as many at a time as its cache holds."""
        logits = columns_NxM.size * self.mask.shape[1] ** 2
        count = min(len(rows_N), math.ceil(logits / LOGITS_AT_ONCE))
        if count < 2 or jax.default_backend() != "cpu":
            return function(rows_N, columns_NxM, *more)
        size = math.ceil(len(rows_N) / count)
        chunks = [to_blocks(x, size) for x in (rows_N, columns_NxM, *more)]
        results = jax.lax.map(jax.checkpoint(lambda x: function(*x), prevent_cse=False), chunks)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[: len(rows_N)], results)

    def everything(self, rows_N: Array) -> Array:
        """Lists all the blocks for each of these rows."""
        return jnp.tile(jnp.arange(len(self.mask), dtype=jnp.int32), (len(rows_N), 1))

    def or_everything(self, rows_N: Array, columns_NxM: Array | None) -> Array:
        """The listed blocks, or all of them if there is no list."""
        return self.everything(rows_N) if columns_NxM is None else columns_NxM

    def _gather_cells(self, rows_N: Array, columns_NxM: Array) -> tuple[Array, Array, Array, Array]:
        """k and v as [N, M, S, D], and the bias and visibility, which broadcast to [N, M, T, S]."""
        size, is_listed_NxM = self.mask.shape[1], (columns_NxM >= 0) & (columns_NxM < len(self.k))
        index_NxM = jnp.where(is_listed_NxM, columns_NxM, 0)
        visible = (self.mask[index_NxM] & is_listed_NxM[:, :, None])[:, :, None]
        if self.causal:
            ahead_NxMx1x1 = (index_NxM - rows_N[:, None])[:, :, None, None] * size
            visible &= ahead_NxMx1x1 + jnp.arange(size) <= jnp.arange(size)[:, None]
        if self.pairs is not None:
            visible &= self.pairs[rows_N[:, None], index_NxM]
        bias = self.bias.tiles(rows_N, index_NxM, size)
        return self.k[index_NxM], self.v[index_NxM], bias, visible


def side_by_side(tiles_NxMxTxS: Array) -> Array:
    """[N, T, M * S]: each row's tiles, joined along the keys."""
    return jax.lax.collapse(tiles_NxMxTxS.swapaxes(1, 2), 2, 4)


class Tokens(NamedTuple):
    """One head's inputs before they are cut into blocks. `q` is [T, D], `k` and `v` are [S, D]."""

    q: Array
    k: Array
    v: Array
    mask: Array
    """[S], True on real keys."""
    bias: Bias
    causal: bool
    pairs: Array | None
    """[T, S]: whether a query may see a key, where `mask` and `causal` do not say it all."""

    def in_blocks(self, size: int) -> Blocks:
        """The same inputs in blocks of this size. There must be as many queries as keys."""
        q, k, v, mask = (to_blocks(x, size) for x in (self.q, self.k, self.v, self.mask))
        pairs = self.pairs
        if pairs is not None:
            pairs = jnp.pad(pairs, (0, -len(pairs) % size)).reshape(*mask.shape, *mask.shape)
            pairs = pairs.swapaxes(1, 2)
        return Blocks(q, k, v, mask, self.bias, causal=self.causal, pairs=pairs)
