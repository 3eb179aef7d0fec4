"""Which blocks connect: the window, the global blocks, and the rules for extra ones.

A list of blocks is an int32 array with -1 in an empty slot. Everything follows from which blocks
are real, so padding never changes a document's graph.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class BlockPattern:
    """Each query block sees a window of blocks, the global blocks, and some extra blocks."""

    block_size: int = 64
    num_window: int = 3
    num_global: int = 2
    num_extra: int = 3

    def __post_init__(self) -> None:
        if self.block_size < 1:
            raise ValueError(f"block_size must be at least 1, not {self.block_size}.")
        if self.num_window < 1 or self.num_window % 2 == 0:
            raise ValueError(f"num_window must be odd and positive, not {self.num_window}.")
        for name in ("num_global", "num_extra"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must be 0 or more, not {getattr(self, name)}.")

    def connects_everything(self, num_blocks: int, causal: bool) -> bool:
        """Whether the window and the global blocks leave nothing out, in so short a document."""
        num_global = (self.num_global + 1) // 2 if causal else self.num_global
        return num_blocks - num_global <= self.num_window // 2 + 1


class Graph(NamedTuple):
    """The part of one document's graph that no selector decides."""

    real_N: Array
    """Whether a block holds any real token."""
    global_M: Array
    """The global blocks."""
    is_global_N: Array
    fixed_NxM: Array
    """Each row's window, then the global blocks, with no block listed twice."""
    open_NxN: Array
    """Whether row i may pick block j."""
    global_rows_G: Array
    """The rows that see every block: the global blocks, or none in a causal graph."""


def build_graph(pattern: BlockPattern, real_N: Array, causal: bool = False) -> Graph:
    """The window and the global blocks of one document.

    A causal graph is the usual one with the future hidden, so it keeps only the global blocks at
    the front.
    """
    block_N = jnp.arange(len(real_N), dtype=jnp.int32)
    count = real_N.sum(dtype=jnp.int32)
    order_M = jnp.arange(0, pattern.num_global, 2 if causal else 1, dtype=jnp.int32)
    # Global blocks are the real ones in turn from the front and from the end.
    rank_M = jnp.where(order_M % 2 == 0, order_M // 2, count - 1 - order_M // 2)
    global_M = (real_N.cumsum() <= rank_M[:, None]).sum(1, dtype=jnp.int32)
    global_M = jnp.where((rank_M if causal else order_M) < count, global_M, -1)
    is_global_N = (block_N[:, None] == global_M).any(1)
    ordinary_N = real_N & ~is_global_N

    half = pattern.num_window // 2
    window_NxM = block_N[:, None] + jnp.arange(-half, half + 1, dtype=jnp.int32)
    keep_NxM = (window_NxM >= 0) & (window_NxM < len(real_N)) & ordinary_N[window_NxM]
    fixed_NxM = jnp.concatenate(
        [jnp.where(keep_NxM, window_NxM, -1), jnp.tile(global_M, (len(real_N), 1))], axis=1
    )
    behind_NxN = block_N[:, None] - block_N
    if causal:
        fixed_NxM = jnp.where(fixed_NxM <= block_N[:, None], fixed_NxM, -1)
    distance_NxN = behind_NxN if causal else abs(behind_NxN)
    open_NxN = ordinary_N[:, None] & ordinary_N & (distance_NxN > half)
    global_rows_G = global_M[:0] if causal else global_M
    return Graph(real_N, global_M, is_global_N, fixed_NxM, open_NxN, global_rows_G)


def listed(blocks_NxM: Array, num_blocks: int) -> Array:
    """[..., N]: whether each row lists block j."""
    return (blocks_NxM[..., None] == jnp.arange(num_blocks)).any(-2)


def per_cell(
    draw: Callable[[Array], Array], key: Array, num_blocks: int, columns_NxM: Array | None = None
) -> Array:
    """[N, N], or [N, M] for listed cells: draws that depend on (key, i, j), and not on padding."""

    def cell(i: Array, j: Array) -> Array:
        return draw(jax.random.fold_in(key, (i << 16) + j.astype(jnp.uint32)))

    block_N = jnp.arange(num_blocks, dtype=jnp.uint32)
    columns_NxM = jnp.tile(block_N, (num_blocks, 1)) if columns_NxM is None else columns_NxM
    return jax.vmap(jax.vmap(cell, (None, 0)))(block_N, columns_NxM)


def best_blocks(score_NxN: Array, open_NxN: Array, count: int) -> Array:
    """[N, count]: each row's open blocks of highest score. Ties go to the earlier block."""
    # A NaN or infinite score must not lose an open block its place to a closed one.
    score_NxN = jnp.where(open_NxN, jnp.nan_to_num(score_NxN.astype(jnp.float32)), -jnp.inf)
    available = min(count, open_NxN.shape[1])
    top_NxM, picks_NxM = jax.lax.top_k(score_NxN, available)
    picks_NxM = jnp.where(top_NxM > -jnp.inf, picks_NxM, -1)
    return jnp.pad(picks_NxM, ((0, 0), (0, count - available)), constant_values=-1)


def valid_picks(picks_NxM: Array, open_NxN: Array) -> Array:
    """Empties each slot whose pick is repeated, fixed, padded or out of range."""
    in_range_NxM = (picks_NxM >= 0) & (picks_NxM < open_NxN.shape[1])
    is_open_NxM = jnp.take_along_axis(open_NxN, picks_NxM, axis=1, mode="clip")
    repeated_NxM = jnp.tril(picks_NxM[:, :, None] == picks_NxM[:, None, :], -1).any(2)
    return jnp.where(in_range_NxM & is_open_NxM & ~repeated_NxM, picks_NxM, -1).astype(jnp.int32)
