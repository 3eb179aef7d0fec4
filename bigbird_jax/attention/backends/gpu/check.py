"""The kernels against the portable path, on one small problem that needs every part of them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bigbird_jax.attention.backends import self_check
from bigbird_jax.attention.backends.gpu.passes import PART_SIZE, Passes, block_weights
from bigbird_jax.attention.backends.portable import PORTABLE
from bigbird_jax.attention.bias import RelativeBias
from bigbird_jax.attention.mixers import softmax
from bigbird_jax.attention.problem import BlockList, Problem

BLOCK_SIZE = 64
# Enough for the global row to have two parts, and the global column one.
NUM_BLOCKS = PART_SIZE + 1


def compare_with_portable(dtype: str, head_dim: int) -> None:
    """Raises unless the output, every gradient and the blocks' weights agree."""
    rng, length = np.random.default_rng(0), NUM_BLOCKS * BLOCK_SIZE - 5

    def normal(heads: int) -> Array:
        x = rng.normal(size=(1, length, heads, head_dim))
        return jax.device_put(x.astype(jnp.dtype(dtype)).astype(np.float32))

    mask_BxL = jax.device_put((np.arange(length)[None] >= 3) & (np.arange(length) != 70))
    problem = Problem(
        q=normal(heads=2),
        k=normal(heads=1),
        v=normal(heads=1),
        bias=RelativeBias(jnp.array(rng.normal(size=(2, 41)), jnp.float32)),
        query_mask_BxT=mask_BxL,
        key_mask_BxS=mask_BxL,
        pairs=None,
        start_B=jnp.array([3], jnp.int32),
        mixer=softmax,
        scale=head_dim**-0.5,
        block_size=BLOCK_SIZE,
        causal=True,
        precision=dtype,
    )
    # Each row lists the first block, an empty slot and itself. The last row is global.
    columns_NxM = [[0, -1, row] for row in range(NUM_BLOCKS)]
    blocks = BlockList(jnp.array([columns_NxM] * 2), jnp.array([[NUM_BLOCKS - 1]]))
    for got, wanted in zip(*_both(problem, blocks, normal(heads=2)), strict=True):
        self_check.require_close(got, wanted)


@jax.jit
def _both(problem: Problem, blocks: BlockList, d_output: Array) -> list[list[Array]]:
    def with_gradients(function: Callable[..., Array]) -> list[Array]:
        inputs, rest = problem.split()
        output, pull_back = jax.vjp(lambda x: function(rest.join(x), blocks, None), inputs)
        return [output, *jax.tree.leaves(pull_back(d_output))]

    # Row 2 of the second head, whose tokens are all real.
    rows_R, columns_RxM = jnp.array([2]), jnp.array([[1]])
    ours = block_weights(problem, jnp.int32(1), rows_R, columns_RxM).log()
    _, portable = problem.map_heads(
        lambda _, x: x.in_blocks(BLOCK_SIZE).mix_cells(softmax, rows_R, columns_RxM).log_weight()
    )
    return [
        [*with_gradients(Passes(mergeable=False)), ours],
        [*with_gradients(PORTABLE.output), portable],
    ]
