"""The native kernels' forward and backward passes over a whole call."""

import dataclasses
from typing import Any

from jax import Array

from bigbird_jax.attention.backends.native import library, operands
from bigbird_jax.attention.backends.native.operands import floats, nothing
from bigbird_jax.attention.backends.passes import Backward, KernelPasses
from bigbird_jax.attention.partial import Weight
from bigbird_jax.attention.problem import BlockList, Problem


@dataclasses.dataclass(frozen=True)
class Passes(KernelPasses):
    """The kernels named `<prefix>_forward` and `<prefix>_backward`."""

    prefix: str
    weight_per_channel: bool

    def attend(
        self, problem: Problem, blocks: BlockList | None, with_weight: bool
    ) -> tuple[Array, Weight]:
        (batch, _, num_heads, head_dim), size = problem.q.shape, problem.block_size
        rows = batch * num_heads, problem.num_blocks
        if not self.weight_per_channel:
            weight = floats(*rows, size, 1), floats(*rows, size, 1)
        elif with_weight:
            tops = size if problem.causal else 1
            weight = floats(*rows, size, head_dim), floats(*rows, tops, head_dim)
        else:
            weight = floats(0), floats(0)
        output, total, top = library.call(
            f"{self.prefix}_forward",
            [*operands.of_problem(problem), *operands.of_blocks(blocks)],
            [floats(*problem.q.shape), *weight],
        )
        return output, Weight(total, top)

    def gradients(self, problem: Problem, blocks: BlockList | None, given: Backward) -> Any:
        shared = [*operands.of_problem(problem), *operands.of_blocks(blocks)]
        d_log_weight = nothing() if given.d_log_weight is None else given.d_log_weight
        differentiated = problem.q, problem.k, problem.v, operands.bias_table(problem)
        return library.call(
            f"{self.prefix}_backward",
            [*shared, given.output, *given.weight, given.d_output, d_log_weight],
            [floats(*x.shape) for x in differentiated],
        )
