"""Which blocks connect: the window, the global blocks, and the rules for extra ones.

A list of blocks is an int32 array with -1 in an empty slot. Everything follows from the number of
real blocks, so padding never changes a document's graph.
"""

import dataclasses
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


def build_graph(pattern: BlockPattern, real_N: Array) -> Graph:
    """The window and the global blocks of a document whose real blocks come first."""
    block_N = jnp.arange(len(real_N), dtype=jnp.int32)
    count = real_N.sum(dtype=jnp.int32)
    turn_M = jnp.arange(pattern.num_global, dtype=jnp.int32)
    global_M = jnp.where(turn_M % 2 == 0, turn_M // 2, count - 1 - turn_M // 2)
    global_M = jnp.where(turn_M < count, global_M, -1)
    is_global_N = (block_N[:, None] == global_M).any(1)

    half = pattern.num_window // 2
    window_NxM = block_N[:, None] + jnp.arange(-half, half + 1, dtype=jnp.int32)
    keep_NxM = (window_NxM >= 0) & (window_NxM < count)
    keep_NxM &= ~(window_NxM[:, :, None] == global_M).any(2)
    fixed_NxM = jnp.concatenate(
        [jnp.where(keep_NxM, window_NxM, -1), jnp.tile(global_M, (len(real_N), 1))], axis=1
    )

    ordinary_N = real_N & ~is_global_N
    open_NxN = ordinary_N[:, None] & ordinary_N & (abs(block_N[:, None] - block_N) > half)
    return Graph(real_N, global_M, is_global_N, fixed_NxM, open_NxN)


def listed(blocks_NxM: Array, num_blocks: int) -> Array:
    """[N, N]: whether row i lists block j."""
    return (blocks_NxM[:, :, None] == jnp.arange(num_blocks)).any(1)


def best_blocks(score_NxN: Array, open_NxN: Array, count: int) -> Array:
    """Each row's `count` open blocks of highest score. Ties go to the earlier block."""
    # A NaN or infinite score must not lose an open block its place to a closed one.
    score_NxN = jnp.where(open_NxN, jnp.nan_to_num(score_NxN.astype(jnp.float32)), -jnp.inf)
    available = min(count, open_NxN.shape[1])
    top_NxM, picks_NxM = jax.lax.top_k(score_NxN, available)
    picks_NxM = jnp.where(top_NxM > -jnp.inf, picks_NxM, -1)
    return jnp.pad(picks_NxM, ((0, 0), (0, count - available)), constant_values=-1)


def valid_picks(picks_NxM: Array, open_NxN: Array) -> Array:
    """Empties each slot whose pick is repeated, fixed, padded or out of range."""
    in_range_NxM = (picks_NxM >= 0) & (picks_NxM < len(open_NxN))
    is_open_NxM = jnp.take_along_axis(open_NxN, picks_NxM, axis=1, mode="clip")
    repeated_NxM = jnp.tril(picks_NxM[:, :, None] == picks_NxM[:, None, :], -1).any(2)
    return jnp.where(in_range_NxM & is_open_NxM & ~repeated_NxM, picks_NxM, -1).astype(jnp.int32)
