"""softmax(q k' + bias) v for stacks of problems, with a backward pass that keeps only its inputs.

q is [..., T, D], k and v are [..., S, D], and the bias is [..., T, S] or [..., 1, S], with -inf
for a hidden key. `jax.custom_vjp` would rule out forward-mode differentiation, so the derivative
is a linear primitive: evaluated, it is the ordinary JVP, and transposed, it is `_backward`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from bigbird_jax.attention import cudnn
from bigbird_jax.attention.mixers import EMPTY
from bigbird_jax.attention.products import matmul


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def softmax_attention(fused: str | None, q: Array, k: Array, v: Array, bias: Array) -> Array:
    """The output. `fused` is the 16-bit type that cuDNN is to compute in, or None for no cuDNN."""
    return _forward(q, k, v, bias) if fused is None else cudnn.forward(fused)(q, k, v, bias)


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


def _tangent(*inputs_and_tangents: Array, fused: str | None) -> Array:
    return jax.jvp(_forward, inputs_and_tangents[:4], inputs_and_tangents[4:])[1]


def _transposed(d_output: Any, *arguments: Any, fused: str | None) -> list[Array | None]:
    backward: Any = _backward if fused is None else cudnn.backward(fused)
    gradients = backward(*arguments[:4], ad.instantiate_zeros(d_output))
    asked = map(ad.is_undefined_primal, arguments[4:])
    return [
        *[None] * 4,
        *(x if wanted else None for x, wanted in zip(gradients, asked, strict=True)),
    ]


def _batched(
    arguments: Sequence[Array], axes: Sequence[int | None], fused: str | None
) -> tuple[Array, int]:
    pairs = list(zip(arguments, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    stacked = (batching.bdim_at_front(x, axis, size) for x, axis in pairs)
    return _tangent_p.bind(*stacked, fused=fused), 0


def _second_order(arguments: Sequence[Array], tangents: Sequence[Any], fused: str | None) -> Any:
    tangent = functools.partial(_tangent, fused=fused)
    return jax.jvp(tangent, tuple(arguments), tuple(map(ad.instantiate_zeros, tangents)))


_tangent_p = Primitive("softmax_attention_tangent")
_tangent_p.def_impl(_tangent)
_tangent_p.def_abstract_eval(lambda q, *others, fused: q)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_tangent, multiple_results=False))
ad.primitive_transposes[_tangent_p] = _transposed
ad.primitive_jvps[_tangent_p] = _second_order
batching.primitive_batchers[_tangent_p] = _batched


@softmax_attention.defjvp
def _jvp(fused: str | None, inputs: Sequence[Array], tangents: Sequence[Array]) -> Any:
    # Inside `shard_map`, adding this makes them all vary over the same axes, as the gradients do.
    zero = functools.reduce(jnp.add, (jnp.zeros_like(x, shape=()) for x in inputs))
    arguments = (x + zero for x in (*inputs, *tangents))
    return softmax_attention(fused, *inputs), _tangent_p.bind(*arguments, fused=fused)
