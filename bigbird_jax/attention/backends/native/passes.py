"""The forward and backward passes over a whole call, and the derivatives that they give."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.backends.native import library, operands
from bigbird_jax.attention.backends.native.operands import floats, nothing
from bigbird_jax.attention.backends.portable import PORTABLE
from bigbird_jax.attention.bias import RelativeBias
from bigbird_jax.attention.derivatives import Kernel
from bigbird_jax.attention.partial import Partial, Weight
from bigbird_jax.attention.problem import BlockList, Problem


class Constants(NamedTuple):
    """All of a call but q, k, v and the bias."""

    problem: Problem
    blocks: BlockList | None
    known: Partial | None


@dataclasses.dataclass(frozen=True)
class Passes:
    """One mixer's pair of kernels, named `<prefix>_forward` and `<prefix>_backward`.

    The result is the output, [B, T, H, D]. If it is to be `mergeable`, it is the output and the log
    of each query's weight, as [P, N, T, ...].
    """

    prefix: str
    weight_per_channel: bool
    mergeable: bool

    def __call__(self, problem: Problem, blocks: BlockList | None, known: Partial | None) -> Any:
        inputs, rest = problem.split()
        kernel = Kernel(self._forward, self._backward, self._plain)
        return kernel(inputs, Constants(rest, blocks, known))

    def _forward(self, inputs: Any, constants: Constants, saving: bool) -> tuple[Any, Any]:
        problem, known = constants.problem.join(inputs), constants.known
        if known is None:
            output, weight = self._attend(problem, constants.blocks, saving or self.mergeable)
        else:
            output = problem.to_tokens(jax.lax.collapse(known.output(), 1, 3))
            weight = known.weight()
        if not self.mergeable:
            return output, (output, weight)
        in_blocks = problem.to_blocks(output) if known is None else known.output()
        return (in_blocks, weight.log()), (output, weight)

    def _attend(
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

    def _backward(self, inputs: Any, constants: Constants, saved: Any, given: Any) -> Any:
        problem, (output, weight) = constants.problem.join(inputs), saved
        d_output, d_log_weight = given if self.mergeable else (given, nothing())
        if self.mergeable:
            d_output = problem.to_tokens(jax.lax.collapse(d_output, 1, 3))
        shared = [*operands.of_problem(problem), *operands.of_blocks(constants.blocks)]
        d_q, d_k, d_v, d_table = library.call(
            f"{self.prefix}_backward",
            [*shared, output, *weight, d_output, d_log_weight],
            [floats(*x.shape) for x in (*inputs[:3], operands.bias_table(problem))],
        )
        d_bias = problem.bias
        if isinstance(d_bias, RelativeBias):
            d_bias = RelativeBias(d_table.astype(d_bias.table.dtype))
        return d_q, d_k, d_v, d_bias

    def _plain(self, inputs: Any, constants: Constants) -> Any:
        problem, blocks = constants.problem.join(inputs), constants.blocks
        if blocks is None or not self.mergeable:
            return PORTABLE.output(problem, blocks, None).astype(jnp.float32)
        partial = PORTABLE.partial(problem, blocks, None)
        output, log_weight = partial.output(), partial.log_weight()
        # With no bias, AFT's weight is one for all of a block's queries. The kernel's never is.
        log_weight = jnp.broadcast_to(log_weight, (*output.shape[:3], log_weight.shape[3]))
        return output.astype(jnp.float32), log_weight.astype(jnp.float32)
