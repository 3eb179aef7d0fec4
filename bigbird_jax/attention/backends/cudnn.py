"""The back end that gathers blocks as the portable one does, and hands them to cuDNN on a GPU.

A bias of one row only hides keys. cuDNN is given the visible ones first, and their number.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from bigbird_jax.attention import reference
from bigbird_jax.attention.backends import self_check
from bigbird_jax.attention.backends.portable import Call, Portable
from bigbird_jax.attention.derivatives import Kernel
from bigbird_jax.attention.mixers import block_mixer
from bigbird_jax.attention.mixers.softmax_kernel import as_kernel
from bigbird_jax.attention.problem import Problem

# cuDNN refuses some lengths, and takes every multiple of this.
ALIGNMENT = 16
# In one call. An axis of a CUDA grid ends at 65,535.
MOST_PROBLEMS = 2**15
# The bias of a hidden key. These are JAX's own: cuDNN errs when it subtracts two larger ones.
HIDDEN = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}


class Cudnn(Portable):
    """Softmax of 16-bit inputs. A selector's own attention stays portable."""

    name = "cudnn"
    priority = 1

    def supports(self, call: Call) -> bool:
        suits = block_mixer(call.mixer).is_softmax_of_logits
        suits &= not call.remainder and not call.repeats_blocks
        suits &= call.pattern is None or call.pattern.block_size > 1
        return suits and usable(call.precision, call.head_dim)

    def fused_softmax(self, problem: Problem) -> Kernel:
        return as_kernel(forward(problem.precision), backward(problem.precision))


BACKENDS = (Cudnn(),)


def usable(dtype: DTypeLike, head_dim: int) -> bool:
    """Whether inputs of this type and size can go through cuDNN on the default device."""
    name = jnp.dtype(dtype).name
    suits = name in ("bfloat16", "float16") and head_dim % 8 == 0 and head_dim <= 128
    return suits and jax.default_backend() == "gpu" and _passes_check(name, head_dim)


def forward(dtype: str) -> Callable[..., Array]:
    """(q, k, v, bias) -> output."""
    return _stacked(functools.partial(_attend, dtype))


def backward(dtype: str) -> Callable[..., tuple[Array, ...]]:
    """(q, k, v, bias, d_output) -> the four gradients."""
    return _stacked(lambda *x: jax.vjp(functools.partial(_attend, dtype), *x[:4])[1](x[4]))


def _attend(dtype: str, q_GxTxD: Array, k_GxSxD: Array, v_GxSxD: Array, bias: Array) -> Array:
    def aligned(x: Array) -> Array:
        return jnp.pad(x.astype(dtype), ((0, 0), (0, -x.shape[1] % ALIGNMENT), (0, 0)))

    sees_any = (bias > -jnp.inf).any(2, keepdims=True)
    if bias.shape[1] == 1:
        order_GxSx1 = jnp.argsort(bias[:, 0] == -jnp.inf, axis=1, stable=True)[:, :, None]
        k_GxSxD, v_GxSxD = (jnp.take_along_axis(x, order_GxSx1, 1) for x in (k_GxSxD, v_GxSxD))
    q, k, v = map(aligned, (q_GxTxD, k_GxSxD, v_GxSxD))
    fused = functools.partial(jax.nn.dot_product_attention, scale=1, implementation="cudnn")
    if bias.shape[1] == 1:
        count_G = jnp.maximum((bias[:, 0] > -jnp.inf).sum(1, dtype=jnp.int32), 1)
        # A hidden key may be a copy of a real one, so it must not matter what cuDNN leaves there.
        counted_GxSx1 = jnp.arange(k.shape[1])[:, None] < count_G[:, None, None]
        k, v = (jnp.where(counted_GxSx1, x, 0) for x in (k, v))
        output = fused(
            *(x[:, :, None] for x in (q, k, v)),
            query_seq_lengths=jnp.full(len(q), q.shape[1], jnp.int32),
            key_value_seq_lengths=count_G,
        )[:, :, 0]
    else:
        # The problems become the heads of one example, the shape whose bias gets a gradient.
        hidden = HIDDEN[dtype]
        padding = (0, 0), (0, q.shape[1] - bias.shape[1]), (0, k.shape[1] - bias.shape[2])
        bias = jnp.maximum(jnp.pad(bias, padding, constant_values=hidden), hidden).astype(dtype)
        output = fused(*(x.swapaxes(0, 1)[None] for x in (q, k, v)), bias[None])[0].swapaxes(0, 1)
    return jnp.where(sees_any, output[:, : q_GxTxD.shape[1]], 0).astype(q_GxTxD.dtype)


def _stacked(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of [G, ., .] arrays for any leading axes, those of `vmap` included."""

    @custom_vmap
    def call(*arrays: Array) -> Any:
        flat = [x.reshape(-1, *x.shape[-2:]) for x in arrays]
        starts = range(0, len(flat[0]), MOST_PROBLEMS)
        parts = (function(*(x[i : i + MOST_PROBLEMS] for x in flat)) for i in starts)
        results = jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
        return jax.tree.map(lambda x: x.reshape(*arrays[0].shape[:-2], *x.shape[1:]), results)

    @call.def_vmap
    def _(size: int, is_batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
        pairs = zip(arrays, is_batched, strict=True)
        results = call(*(x if batched else jax.lax.broadcast(x, [size]) for x, batched in pairs))
        return results, jax.tree.map(lambda _: True, results)

    return call


@functools.cache
def _passes_check(dtype: str, head_dim: int) -> bool:
    return self_check.passes(
        "cuDNN's attention failed its check, so the portable path runs instead",
        functools.partial(_compare_with_reference, dtype, head_dim),
    )


def _compare_with_reference(dtype: str, head_dim: int) -> None:
    """Values and gradients, with a bias and without, at a length that needs aligning."""
    rng, length, real = np.random.default_rng(0), 75, 61
    q, k, v, d_output = rng.normal(size=(4, 3, length, head_dim)).astype(np.float32)
    q *= head_dim**-0.5
    sees_S = np.arange(length) < real

    def plain(q: Array, k: Array, v: Array, w: Array) -> Array:
        q, k, v = (x.swapaxes(0, 1)[None] for x in (q * head_dim**0.5, k, v))
        return reference.softmax(q, k, v, w, sees_S[None, None, None])[0].swapaxes(0, 1)

    def both(w: Array) -> Any:
        output, pull_back = jax.vjp(plain, q, k, v, w)
        bias = jnp.where(sees_S, w, -jnp.inf)
        got = forward(dtype)(q, k, v, bias), *backward(dtype)(q, k, v, bias, d_output)
        # A bias of one row is a mask, which has no gradient.
        return list(zip(got, (output, *pull_back(d_output)), strict=True))[: 4 + (w.shape[1] > 1)]

    biases = rng.normal(size=(3, length, length)), np.zeros((3, 1, length))
    pairs = jax.jit(lambda a, b: both(a) + both(b))(*(w.astype(np.float32) for w in biases))
    for got, wanted in pairs:
        self_check.require_close(got, wanted)
