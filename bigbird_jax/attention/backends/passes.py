"""A back end's forward and backward kernels over a whole call, and the derivatives they give."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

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


class Backward(NamedTuple):
    """What a backward pass starts from: the forward pass's results, and their gradients."""

    output: Array
    weight: Weight
    d_output: Array
    d_log_weight: Array | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelPasses(abc.ABC):
    """One mixer's pair of kernels, for calls with no bias or a relative one.

    The result is the output, [B, T, H, D]. If it is to be `mergeable`, it is the output and the log
    of each query's weight, as [P, N, T, ...].
    """

    mergeable: bool

    @abc.abstractmethod
    def attend(
        self, problem: Problem, blocks: BlockList | None, with_weight: bool
    ) -> tuple[Array, Weight]:
        """The output, [B, T, H, D], and each query's weight, [P, N, T, ...], in float32."""

    @abc.abstractmethod
    def gradients(self, problem: Problem, blocks: BlockList | None, given: Backward) -> Any:
        """Those of q, k, v and the bias's table, in float32. With no bias the last is ignored."""

    def __call__(self, problem: Problem, blocks: BlockList | None, known: Partial | None) -> Any:
        inputs, rest = problem.split()
        kernel = Kernel(self._forward, self._backward, self._plain)
        return kernel(inputs, Constants(rest, blocks, known))

    def _forward(self, inputs: Any, constants: Constants, saving: bool) -> tuple[Any, Any]:
        problem, known = constants.problem.join(inputs), constants.known
        if known is None:
            output, weight = self.attend(problem, constants.blocks, saving or self.mergeable)
        else:
            output = problem.to_tokens(jax.lax.collapse(known.output(), 1, 3))
            weight = known.weight()
        if not self.mergeable:
            return output, (output, weight)
        in_blocks = problem.to_blocks(output) if known is None else known.output()
        return (in_blocks, weight.log()), (output, weight)

    def _backward(self, inputs: Any, constants: Constants, saved: Any, given: Any) -> Any:
        problem, (output, weight) = constants.problem.join(inputs), saved
        d_output, d_log_weight = given if self.mergeable else (given, None)
        if self.mergeable:
            d_output = problem.to_tokens(jax.lax.collapse(d_output, 1, 3))
        d_q, d_k, d_v, d_table = self.gradients(
            problem, constants.blocks, Backward(output, weight, d_output, d_log_weight)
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
