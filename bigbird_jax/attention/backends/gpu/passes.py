"""Lays out a call's arrays as csrc/arguments.h has them, and runs the kernels in turn."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from bigbird_jax.attention.backends.gpu.launch import THREADS, TILE, launch
from bigbird_jax.attention.backends.passes import Backward, KernelPasses
from bigbird_jax.attention.bias import RelativeBias
from bigbird_jax.attention.partial import EMPTY, Weight
from bigbird_jax.attention.problem import BlockList, Problem

# A global row or column is computed in parts of this many blocks, as csrc/jobs.h explains.
PART_SIZE = 16


class Arguments:
    """What the kernels of one call share, and the sizes that their grids follow from."""

    def __init__(self, problem: Problem, blocks: BlockList | None) -> None:
        (batch, queries, heads, head_dim), size = problem.q.shape, problem.block_size
        self.scale, self.tiles = problem.scale, -(-size // TILE)
        self.num_columns = -(-problem.k.shape[1] // size)
        # A kernel has this many jobs for each block, or for each part.
        self.jobs_each = batch * heads * self.tiles
        # The float32 numbers of one tile of channels that each thread holds.
        self.sums_each = 8 * -(-head_dim // 16)
        self.arrays = {name: getattr(problem, name).astype(problem.precision) for name in "qkv"}
        self.arrays["query_bits"] = _as_bits(problem.from_start(problem.query_mask_BxT), size)
        self.arrays["key_bits"] = _as_bits(problem.from_start(problem.key_mask_BxS), size)
        self.numbers = {
            "heads": heads,
            "key_heads": problem.k.shape[2],
            "queries": queries,
            "keys": problem.k.shape[1],
            "block_size": size,
            "causal": problem.causal,
            "part_size": PART_SIZE,
        }
        if problem.start_B is not None:
            self.arrays["start"] = problem.start_B.astype(jnp.int32)
        if problem.pairs is not None:
            self.arrays["pairs"] = problem.pairs
            self.numbers["pairs_batch"], self.numbers["pairs_heads"] = problem.pairs.shape[:2]
        if isinstance(problem.bias, RelativeBias):
            self.arrays["bias"] = problem.bias.table.astype(jnp.float32)
            self.numbers["reach"] = problem.bias.reach
        self.row_parts = 0
        if blocks is not None:
            self.list_columns(blocks.columns_PxNxM)
        if blocks is not None and (num_global := blocks.global_rows_BxG.shape[1]):
            self.arrays["global_rows"] = blocks.global_rows_BxG.astype(jnp.int32)
            self.numbers["num_global"] = num_global
            self.row_parts = num_global * -(-self.num_columns // PART_SIZE)

    def list_columns(self, columns_xM: Array) -> None:
        """Has each row read only these blocks."""
        self.arrays["columns"] = columns_xM.astype(jnp.int32)
        self.numbers["slots"] = columns_xM.shape[-1]

    def run(self, kernel: str, count: int, outputs: dict[str, Any], **more: Array) -> list[Array]:
        """Runs a kernel on `count` blocks or parts of every head."""
        numbers = self.numbers | {"parts_only": "parts" in outputs}
        jobs = count * self.jobs_each
        return launch(kernel, jobs, self.arrays | more, numbers, self.scale, outputs)

    def parts(self, count: int, floats: int) -> dict[str, ShapeDtypeStruct]:
        """The output of a launch on `count` parts, in which each thread saves so many `floats`."""
        return {"parts": ShapeDtypeStruct((count * self.jobs_each, floats, THREADS), jnp.float32)}


@dataclasses.dataclass(frozen=True)
class Passes(KernelPasses):
    """Softmax, from q, k and v in 16 bits."""

    def attend(
        self, problem: Problem, blocks: BlockList | None, with_weight: bool
    ) -> tuple[Array, Weight]:
        call, more = Arguments(problem, blocks), {}
        if call.row_parts:
            parts = call.parts(call.row_parts, call.sums_each + 4)
            (more["parts"],) = call.run("forward", call.row_parts, parts)
        rows = len(problem.q) * problem.num_heads, problem.num_blocks, call.tiles * TILE
        outputs = {
            "output": ShapeDtypeStruct(problem.q.shape, problem.precision),
            "log_weight": ShapeDtypeStruct(rows, jnp.float32),
        }
        output, log_PxNxT = call.run("forward", problem.num_blocks, outputs, **more)
        return output.astype(jnp.float32), _weight(log_PxNxT[:, :, : problem.block_size])

    def gradients(self, problem: Problem, blocks: BlockList | None, given: Backward) -> Any:
        call = Arguments(problem, blocks)
        call.arrays["d_output"] = given.d_output.astype(problem.precision)
        call.arrays["statistics"] = _statistics(problem, given)
        d_q, d_table = _by_rows(call, problem)
        d_k, d_v = _by_columns(call, problem, blocks)
        return d_q, d_k, d_v, d_table


def block_weights(problem: Problem, number: Array, rows_R: Array, columns_RxM: Array) -> Weight:
    """[R, M, T, 1]: each listed block's own weight, in one head. Its log is the log-sum-exp."""
    (num_rows, slots), size = columns_RxM.shape, problem.block_size
    if not columns_RxM.size:
        return _weight(jnp.zeros((num_rows, slots, size), jnp.float32))
    call = Arguments(problem, None)
    call.list_columns(columns_RxM)
    del call.arrays["v"]
    call.jobs_each = call.tiles
    shape = num_rows, call.tiles, slots, call.tiles, TILE
    (log_weight,) = call.run(
        "block_weights",
        num_rows * -(-slots // PART_SIZE),
        {"log_weight": ShapeDtypeStruct(shape, jnp.float32)},
        head=number.astype(jnp.int32),
        rows=rows_R.astype(jnp.int32),
    )
    log_RxMxT = jax.lax.collapse(jax.nn.logsumexp(log_weight, axis=3).swapaxes(1, 2), 2, 4)
    return _weight(log_RxMxT[:, :, :size])


def _by_rows(call: Arguments, problem: Problem) -> tuple[Array, Array]:
    """The gradients of q and of the bias's table."""
    bias, more = call.arrays.get("bias", jnp.zeros(1)), {}
    table = {"d_bias": ShapeDtypeStruct(bias.shape, jnp.float32)}
    d_table_in_parts = jnp.zeros(bias.shape, jnp.float32)
    if call.row_parts:
        parts = call.parts(call.row_parts, call.sums_each)
        more["parts"], d_table_in_parts = call.run("backward_rows", call.row_parts, parts | table)
    outputs = {"d_q": ShapeDtypeStruct(problem.q.shape, problem.precision)} | table
    d_q, d_table = call.run("backward_rows", problem.num_blocks, outputs, **more)
    return d_q.astype(jnp.float32), d_table + d_table_in_parts


def _by_columns(call: Arguments, problem: Problem, blocks: BlockList | None) -> list[Array]:
    """The gradients of k and v."""
    more = {} if blocks is None else _cells_by_column(problem, blocks)
    if blocks is not None and (count := blocks.columns_PxNxM[0].size // PART_SIZE):
        parts = call.parts(count, 2 * call.sums_each)
        (more["parts"],) = call.run("backward_columns", count, parts, **more)
    batch, keys, key_heads, head_dim = problem.k.shape
    like_k = ShapeDtypeStruct((batch, keys, problem.num_heads, head_dim), problem.precision)
    results = call.run("backward_columns", call.num_columns, {"d_k": like_k, "d_v": like_k}, **more)
    groups = (x.reshape(batch, keys, key_heads, -1, head_dim) for x in results)
    return [x.sum(3, dtype=jnp.float32) for x in groups]


def _cells_by_column(problem: Problem, blocks: BlockList) -> dict[str, Array]:
    """The block list turned round: for each column, the ordinary rows that list it."""
    columns_PxNxM, num_blocks = blocks.columns_PxNxM.astype(jnp.int32), problem.num_blocks
    row_PxNxM = jax.lax.broadcasted_iota(jnp.int32, columns_PxNxM.shape, 1)
    global_PxG = blocks.global_rows_BxG.repeat(problem.num_heads, axis=0)
    unused = (columns_PxNxM < 0) | (row_PxNxM[..., None] == global_PxG[:, None, None]).any(3)
    cells = (jnp.where(unused, num_blocks, columns_PxNxM), row_PxNxM)
    columns_PxC, rows_PxC = jax.lax.sort([jax.lax.collapse(x, 1, 3) for x in cells], num_keys=1)
    # Unrolled, since a GPU launches each turn of a loop apart.
    find = jax.vmap(
        lambda x: jnp.searchsorted(x, jnp.arange(num_blocks + 1), method="scan_unrolled")
    )
    first_PxN = find(columns_PxC).astype(jnp.int32)
    return {"cell_rows": rows_PxC, "cell_columns": columns_PxC, "first_cells": first_PxN}


def _statistics(problem: Problem, given: Backward) -> Array:
    """[P, N, tiles, 2, 64]: each query's log-sum-exp in base 2, and its delta (csrc/backward.h)."""
    # Rounded as the kernels see it, so that a row's gradients of the logits add up to 0.
    d_output = given.d_output.astype(problem.precision)
    delta = problem.to_blocks((d_output * given.output).sum(3, keepdims=True))
    if given.d_log_weight is not None:
        delta -= given.d_log_weight
    both = given.weight.log() / jnp.log(2), delta
    return jnp.stack([_in_pieces(x[..., 0], TILE) for x in both], axis=3).astype(jnp.float32)


def _as_bits(mask_BxL: Array, block_size: int) -> Array:
    """[B, N, tiles, 2]: a bit for each token."""
    mask = _in_pieces(_in_pieces(_in_pieces(mask_BxL, block_size), TILE), 32)
    return (mask.astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)).sum(4, dtype=jnp.uint32)


def _in_pieces(x: Array, size: int) -> Array:
    """[..., L] -> [..., pieces, size], filled out with zeros."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    return padded.reshape(*x.shape[:-1], -1, size)


def _weight(log: Array) -> Weight:
    return Weight((log > EMPTY).astype(jnp.float32)[..., None], log[..., None])
