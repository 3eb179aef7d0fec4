"""The back end for NVIDIA GPUs: our CUDA kernels, in csrc/, which read the block list in place."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention import rows
from bigbird_jax.attention.backends import cudnn, self_check
from bigbird_jax.attention.backends.gpu import check, launch
from bigbird_jax.attention.backends.gpu.passes import Passes, block_weights
from bigbird_jax.attention.backends.native.operands import place_of
from bigbird_jax.attention.backends.portable import Call, Observation, Portable
from bigbird_jax.attention.bias import NoBias, RelativeBias
from bigbird_jax.attention.mixers import softmax
from bigbird_jax.attention.partial import Partial, Weight, merge_along
from bigbird_jax.attention.problem import BlockList, Problem

if TYPE_CHECKING:
    from bigbird_jax.attention.head import Head

# A block takes whole tiles of 64 x 64 logits, of which a smaller one would waste nearly all.
SMALLEST_BLOCK = 32


class Cuda(Portable):
    """Softmax of 16-bit inputs, over any graph."""

    name = "cuda"
    priority = 2

    def supports(self, call: Call) -> bool:
        suits = call.mixer is softmax and call.bias in (NoBias, RelativeBias)
        suits &= call.precision in ("bfloat16", "float16")
        suits &= call.head_dim % 8 == 0 and call.head_dim <= 128
        suits &= call.pattern is None or call.pattern.block_size >= SMALLEST_BLOCK
        if not suits or jax.default_backend() != launch.PLATFORMS[launch.mode()]:
            return False
        # cuDNN is given any bias, causality or pairs as a matrix. With none, it is flash attention.
        is_plain = call.bias is NoBias and not call.causal and not call.has_pairs
        if call.pattern is None and is_plain and cudnn.usable(call.precision, call.head_dim):
            return False
        return _passes_check(launch.mode(), call.precision, call.head_dim)

    def output(self, problem: Problem, blocks: BlockList | None, known: Partial | None) -> Array:
        return Passes(mergeable=False)(problem, blocks, known)

    def partial(self, problem: Problem, blocks: BlockList, known: Partial | None) -> Partial:
        return Partial.of_output(*Passes(mergeable=True)(problem, blocks, known))

    def observe(
        self,
        head: "Head",
        rows_R: Array,
        columns_RxM: Array | None,
        fixed: Weight | None = None,
        so_far: Partial | None = None,
    ) -> Observation:
        # Weights need no values, so the output is left to the one pass at the end.
        cells = block_weights(*place_of(head), rows_R, head.or_everything(rows_R, columns_RxM))
        total = merge_along(Partial(jnp.zeros_like(cells.denominator), *cells), axis=1)
        return Observation(
            rows.share(head, fixed, rows_R, total, cells), total.weight(), None, cells
        )


BACKENDS = (Cuda(),)


@functools.cache
def _passes_check(mode: str, dtype: str, head_dim: int) -> bool:
    return self_check.passes(
        f"The CUDA kernel is not used ({launch.VARIABLE}=none hides this), as its check failed",
        functools.partial(check.compare_with_portable, dtype, head_dim),
    )
