"""Position biases w_ts, which hand out pieces of themselves and never a length x length array."""

import math
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array


class Bias(Protocol):
    """What attention asks of a bias. All but `head` and `reach` are asked of one head's bias."""

    @property
    def reach(self) -> int | None:
        """The distance from which w is one constant on each side, or None if it never is."""

    def head(self, index: Array) -> Self:
        """The bias of one head."""

    def far(self) -> Array:
        """The two constants beyond `reach`: for earlier keys, and for later keys."""

    def strip(self, start: Array, num_queries: int, num_keys: int) -> Array:
        """w for the queries from `start` on, against the keys from 0. Broadcasts to [T, S]."""

    def tiles(self, rows_N: Array, columns_NxM: Array, size: int) -> Array:
        """w between query blocks and their listed key blocks. Broadcasts to [N, M, T, S]."""

    def pooled(self, num_blocks: int, size: int) -> Array:
        """[N, N]: the mean of w between each two blocks, or an estimate of it."""


@struct.dataclass
class NoBias:
    """w = 0."""

    @property
    def reach(self) -> int:
        return 0

    def head(self, index: Array) -> Self:
        return self

    def far(self) -> Array:
        return jnp.zeros(2, jnp.float32)

    def strip(self, start: Array, num_queries: int, num_keys: int) -> Array:
        return jnp.zeros((1, 1), jnp.float32)

    def tiles(self, rows_N: Array, columns_NxM: Array, size: int) -> Array:
        return jnp.zeros((*columns_NxM.shape, 1, size), jnp.float32)

    def pooled(self, num_blocks: int, size: int) -> Array:
        return jnp.zeros((num_blocks, num_blocks), jnp.float32)


@struct.dataclass
class RelativeBias:
    """w_ts = table[head, reach + clip(s - t, -reach, reach)], for a table [H, 2 * reach + 1]."""

    table: Array

    @property
    def reach(self) -> int:
        return self.table.shape[-1] // 2

    def head(self, index: Array) -> Self:
        return type(self)(self.table[index])

    def far(self) -> Array:
        return jnp.stack([self.table[0], self.table[-1]])

    def strip(self, start: Array | int, num_queries: int, num_keys: int) -> Array:
        # Rows cut one element shorter than the repeated line each start one element earlier. This
        # builds the Toeplitz matrix with no [T, S] gather, whose gradient is a slow scatter.
        period = num_queries + num_keys
        distance = jnp.arange(period) - (num_queries - 1) - start
        line = self.table[jnp.clip(distance, -self.reach, self.reach) + self.reach]
        skewed = jnp.tile(line, num_queries)[: num_queries * (period - 1)]
        return skewed.reshape(num_queries, period - 1)[:, num_queries - 1 :]

    def tiles(self, rows_N: Array, columns_NxM: Array, size: int) -> Array:
        distinct, index_NxM = self._distinct_tiles(columns_NxM - rows_N[:, None], size)
        return distinct[index_NxM]

    def pooled(self, num_blocks: int, size: int) -> Array:
        block_N = jnp.arange(num_blocks)
        distinct, index_NxN = self._distinct_tiles(block_N - block_N[:, None], size)
        return distinct.mean((1, 2))[index_NxN]

    def _distinct_tiles(self, offset: Array, size: int) -> tuple[Array, Array]:
        """The few different tiles that there are, and which of them lies at each block offset."""
        limit = blocks_within(self.reach, size) + 1
        strip = self.strip(limit * size, size, (2 * limit + 1) * size)
        return strip.reshape(size, -1, size).swapaxes(0, 1), jnp.clip(offset, -limit, limit) + limit


@struct.dataclass
class FactorisedBias:
    """w_ts = u_t . v_s for u and v of [length, rank], shared by the heads (AFT-full).

    With a `window`, w is 0 wherever |t - s| >= window (AFT-local).
    """

    u: Array
    v: Array
    window: int | None = struct.field(pytree_node=False, default=None)

    @property
    def reach(self) -> int | None:
        return self.window

    def head(self, index: Array) -> Self:
        return self

    def far(self) -> Array:
        return jnp.zeros(2, self.u.dtype)

    def strip(self, start: Array, num_queries: int, num_keys: int) -> Array:
        return self._between(start + jnp.arange(num_queries), jnp.arange(num_keys))

    def tiles(self, rows_N: Array, columns_NxM: Array, size: int) -> Array:
        t_Nx1xT = rows_N[:, None, None] * size + jnp.arange(size)
        return self._between(t_Nx1xT, columns_NxM[:, :, None] * size + jnp.arange(size))

    def pooled(self, num_blocks: int, size: int) -> Array:
        block_N = jnp.arange(num_blocks)
        position_NxT = block_N[:, None] * size + jnp.arange(size)
        u, v = (x.take(position_NxT, axis=0, mode="clip").mean(1) for x in (self.u, self.v))
        return self._inside_window(u @ v.T, (block_N - block_N[:, None]) * size)

    def _between(self, t: Array, s: Array) -> Array:
        # Only padding lies past the tables' ends, so the rows it gets do not matter.
        u, v = self.u.take(t, axis=0, mode="clip"), self.v.take(s, axis=0, mode="clip")
        return self._inside_window(u @ v.swapaxes(-1, -2), s[..., None, :] - t[..., None])

    def _inside_window(self, w: Array, distance: Array) -> Array:
        return w if self.window is None else jnp.where(abs(distance) < self.window, w, 0)


def from_token(bias: Bias, start: Array) -> Bias:
    """The same bias with positions counted from `start`, which changes only a factorised one."""
    if not isinstance(bias, FactorisedBias):
        return bias
    return jax.tree.map(lambda x: jnp.roll(x, -start, axis=0), bias)


def blocks_within(reach: int, size: int) -> int:
    """How many blocks on each side hold a key nearer than `reach` to some query of a block."""
    return max(0, math.ceil((reach - 1) / size))
