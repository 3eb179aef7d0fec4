"""A `Problem` and a `BlockList` as the flat lists of arrays that csrc/problem.cc reads.

An array with no elements stands for an argument that is left out.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.bias import RelativeBias
from bigbird_jax.attention.problem import BlockList, Problem

if TYPE_CHECKING:
    from bigbird_jax.attention.head import Head


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    """The type of a float32 output."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def nothing(dtype: Any = jnp.float32) -> Array:
    """An argument that is left out."""
    return jnp.zeros(0, dtype)


def bias_table(problem: Problem) -> Array:
    """[H, 2 * reach + 1], or nothing."""
    if isinstance(problem.bias, RelativeBias):
        return problem.bias.table.astype(jnp.float32)
    return nothing()


def of_problem(problem: Problem) -> list[Array]:
    """What every attention kernel takes first."""
    no_start_B = jnp.zeros(len(problem.q), jnp.int32)
    return [
        jnp.array([problem.block_size, problem.causal], jnp.int32),
        jnp.float32(problem.scale),
        problem.q,
        problem.k,
        problem.v,
        problem.query_mask_BxT,
        problem.key_mask_BxS,
        nothing(bool) if problem.pairs is None else problem.pairs,
        no_start_B if problem.start_B is None else problem.start_B,
        bias_table(problem),
    ]


def of_blocks(blocks: BlockList | None) -> list[Array]:
    """Whether every row sees all, and otherwise the list."""
    if blocks is None:
        return [jnp.array(True), nothing(jnp.int32), nothing(jnp.int32)]
    return [jnp.array(False), *(x.astype(jnp.int32) for x in blocks)]


def of_rows(rows_R: Array, columns_RxM: Array) -> list[Array]:
    """Some rows of one head, and the blocks that each lists."""
    if columns_RxM.ndim != 2 or rows_R.shape != columns_RxM.shape[:1]:
        raise ValueError(f"Rows of {rows_R.shape} do not go with columns of {columns_RxM.shape}.")
    return [rows_R.astype(jnp.int32), columns_RxM.astype(jnp.int32)]


def place_of(head: "Head") -> tuple[Problem, Array]:
    """The call that this head is part of, and its number there."""
    assert head.origin is not None, "Head.backend is native only for a head with an origin."
    return head.origin.problem, head.origin.number
