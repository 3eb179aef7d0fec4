"""softmax(q k' + bias) v for stacks of problems, with a backward pass that keeps only its inputs.

q is [..., T, D], k and v are [..., S, D], and the bias is [..., T, S] or [..., 1, S], with -inf
for a hidden key.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.derivatives import Kernel
from bigbird_jax.attention.partial import EMPTY
from bigbird_jax.attention.products import matmul


def softmax_attention(fused: Kernel | None, q: Array, k: Array, v: Array, bias: Array) -> Array:
    """The output. `fused` is another library's kernel, from `as_kernel`, or None for XLA's own."""
    return (fused or _THROUGH_XLA)((q, k, v, bias))


def as_kernel(forward: Callable[..., Array], backward: Callable[..., tuple[Array, ...]]) -> Kernel:
    """`forward` maps (q, k, v, bias) to the output. `backward` also takes the output's gradient,
    and returns the four inputs' gradients.
    """
    return Kernel(
        forward=lambda inputs, constants, saving: (forward(*inputs), None),
        backward=lambda inputs, constants, saved, d_output: tuple(backward(*inputs, d_output)),
        plain=lambda inputs, constants: _forward(*inputs),
    )


def _weights(logits: Array, axis: int) -> tuple[Array, Array]:
    # With no `where` and one result, XLA fuses all of this with the products around it.
    top = jnp.maximum(jax.lax.stop_gradient(logits).max(axis, keepdims=True), EMPTY)
    weights = jnp.exp(logits - top)
    return weights, jnp.maximum(weights.sum(axis, keepdims=True), 0.5)


def _forward(q: Array, k: Array, v: Array, bias: Array) -> Array:
    weights, total = _weights(jnp.einsum("...td,...sd->...ts", q, k) + bias, axis=-1)
    return (weights @ v) / total


def _backward(q: Array, k: Array, v: Array, bias: Array, d_output: Array) -> tuple[Array, ...]:
    """Dao et al. 2022, appendix B.2, with keys first, so that dk and dv need no transposition."""
    logits = jnp.einsum("...sd,...td->...st", k, q) + bias.swapaxes(-1, -2)
    p = jnp.divide(*_weights(logits, axis=-2))
    d_p = jnp.einsum("...sd,...td->...st", v, d_output)
    d_logits = p * (d_p - (p * d_p).sum(-2, keepdims=True))
    d_bias = d_logits.sum(-1, keepdims=True) if bias.shape[-2] == 1 else d_logits
    d_q = jnp.einsum("...st,...sd->...td", d_logits, k)
    return d_q, matmul(d_logits, q), matmul(p, d_output), d_bias.swapaxes(-1, -2)


_THROUGH_XLA = as_kernel(_forward, _backward)
