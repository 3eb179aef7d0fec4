"""How a group of queries combines a group of keys, and how such partial results merge."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.products import matmul, matmul_transposed

# The log-scale of a sum over no keys. It is finite so that two empty sums merge without NaN.
EMPTY = -1e30

# AFT multiplies exp(w) by exp(K) in a matmul, so exp(w) and its sums must fit in float32.
AFT_BIAS_LIMIT = 60.0


class Partial(NamedTuple):
    """Attention over some of a row's keys, as two sums in units of exp(log_scale).

    `numerator` is [T, D]. The other two broadcast to it: softmax has one value for each query,
    AFT one for each channel. Where no key is visible, both sums are 0.
    """

    numerator: Array
    denominator: Array
    log_scale: Array

    def output(self) -> Array:
        """The weighted mean, or 0 where no key is visible."""
        denominator = jnp.where(self.denominator == 0, 1, self.denominator)
        # The derivative of a quotient squares the divisor, which can leave float32 unless it is 1.
        unit = jax.lax.stop_gradient(1 / denominator)
        return (self.numerator * unit) / (denominator * unit)

    def log_weight(self) -> Array:
        """The log of the keys' total weight: for softmax, the logits' log-sum-exp."""
        return jnp.maximum(jnp.log(self.denominator) + self.log_scale, EMPTY)


class Weight(NamedTuple):
    """The total weight of some of a row's keys: a `Partial` without its numerator."""

    denominator: Array
    log_scale: Array

    def beside(self, other: "Weight") -> Array:
        """This weight's share of the two together."""
        top = jnp.maximum(self.log_scale, other.log_scale)
        own, rest = (x.denominator * jnp.exp(x.log_scale - top) for x in (self, other))
        return own / jnp.where(own > 0, own + rest, 1)


# (q_TxD, k_SxD, v_SxD, bias, visible) -> Partial. `bias` broadcasts to [T, S]. `visible` is
# [1, S] where all the queries see the same keys, and otherwise [T, S].
Mixer = Callable[[Array, Array, Array, Array, Array], Partial]


def merge(a: Partial, b: Partial) -> Partial:
    """Attention over the keys of both, which must not overlap."""
    top = jax.lax.stop_gradient(jnp.maximum(a.log_scale, b.log_scale))
    weight_a, weight_b = jnp.exp(a.log_scale - top), jnp.exp(b.log_scale - top)
    return Partial(
        a.numerator * weight_a + b.numerator * weight_b,
        a.denominator * weight_a + b.denominator * weight_b,
        top,
    )


def merge_along(parts: Partial, axis: int) -> Partial:
    """`merge` for partial results stacked along an axis."""
    top = jax.lax.stop_gradient(parts.log_scale.max(axis, keepdims=True))
    weight = jnp.exp(parts.log_scale - top)
    return Partial(
        (parts.numerator * weight).sum(axis),
        (parts.denominator * weight).sum(axis),
        top.squeeze(axis),
    )


def stable_exp(x: Array, visible: Array, axis: int) -> tuple[Array, Array]:
    """exp(x - top) where visible and 0 elsewhere, with `top`, the largest visible x."""
    x = jnp.where(visible, x, -jnp.inf)
    top = jnp.maximum(jax.lax.stop_gradient(x).max(axis, keepdims=True), EMPTY)
    return jnp.exp(x - top), top


def softmax(q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array) -> Partial:
    """Vaswani et al. 2017, equation 1, for queries that are already scaled."""
    weight_TxS, top_Tx1 = stable_exp(matmul_transposed(q_TxD, k_SxD) + bias, visible, axis=1)
    return Partial(matmul(weight_TxS, v_SxD), weight_TxS.sum(1, keepdims=True), top_Tx1)


def exp_bias(bias: Array) -> Array:
    """AFT's exp(w), held within what float32 can sum."""
    return jnp.exp(jnp.clip(bias, -AFT_BIAS_LIMIT, AFT_BIAS_LIMIT))


def aft(q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array) -> Partial:
    """Zhai et al. 2021, equation 2: sigmoid(Q_t) sum_s exp(K_s + w_ts) V_s / sum_s exp(K_s + w_ts).

    Keys may have any size. The bias is clipped to +-60, and the result is exact while the bias
    spans less than 70 within a row.
    """
    gate_TxD = jax.nn.sigmoid(q_TxD)
    position_TxS = jnp.broadcast_to(exp_bias(bias), (bias.shape[0], k_SxD.shape[0]))
    if visible.shape[0] == 1:
        content_SxD, top_1xD = stable_exp(k_SxD, visible.T, axis=0)
        numerator_TxD = matmul(position_TxS, content_SxD * v_SxD)
        return Partial(gate_TxD * numerator_TxD, matmul(position_TxS, content_SxD), top_1xD)
    # Each row needs a maximum of its own: one taken over keys it cannot see can underflow it.
    content_TxSxD, top_Tx1xD = stable_exp(k_SxD[None], visible[:, :, None], axis=1)
    weight_TxSxD = content_TxSxD * position_TxS[:, :, None]
    return Partial(gate_TxD * (weight_TxSxD * v_SxD).sum(1), weight_TxSxD.sum(1), top_Tx1xD[:, 0])


MIXERS: dict[str, Mixer] = {"softmax": softmax, "aft": aft}
