"""Attention over some of a row's keys, and how such partial results merge."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# The log-scale of a sum over no keys. It is finite so that two empty sums merge without NaN.
EMPTY = -1e30


class Weight(NamedTuple):
    """The total weight of some of a row's keys: a `Partial` without its numerator."""

    denominator: Array
    log_scale: Array

    def log(self) -> Array:
        """The log of the weight: for softmax, the logits' log-sum-exp."""
        is_empty = self.denominator == 0
        log = jnp.log(jnp.where(is_empty, 1, self.denominator)) + self.log_scale
        return jnp.maximum(jnp.where(is_empty, EMPTY, log), EMPTY)

    def share_against(self, other: "Weight") -> Array:
        """This weight's share of the two together."""
        top = jnp.maximum(self.log_scale, other.log_scale)
        own, rest = (times_exp(x.denominator, x.log_scale - top) for x in (self, other))
        return own / jnp.where(own > 0, own + rest, 1)


class Partial(NamedTuple):
    """Attention over some of a row's keys, as two sums in units of exp(log_scale).

    `numerator` is [T, D]. The other two broadcast to it: softmax has one value for each query,
    AFT one for each channel. Where no key is visible, both sums are 0.
    """

    numerator: Array
    denominator: Array
    log_scale: Array

    @classmethod
    def of_output(cls, output: Array, log_weight: Array) -> "Partial":
        """The reverse of `output` and `log_weight`."""
        return cls(output, jnp.ones_like(log_weight), log_weight)

    def output(self) -> Array:
        """The weighted mean, or 0 where no key is visible."""
        denominator = jnp.where(self.denominator == 0, 1, self.denominator)
        # The derivative of a quotient squares the divisor, which can leave float32 unless it is 1.
        unit = jax.lax.stop_gradient(1 / denominator)
        return (self.numerator * unit) / (denominator * unit)

    def weight(self) -> Weight:
        """The keys' total weight."""
        return Weight(self.denominator, self.log_scale)

    def log_weight(self) -> Array:
        """The log of the keys' total weight: for softmax, the logits' log-sum-exp."""
        return self.weight().log()


def times_exp(x: Array, exponent: Array) -> Array:
    """x * exp(exponent), in two halves, since the factor alone may underflow where x is large."""
    half = jnp.exp(exponent / 2)
    return x * half * half


def merge(a: Partial, b: Partial) -> Partial:
    """Attention over the keys of both, which must not overlap."""
    top = jax.lax.stop_gradient(jnp.maximum(a.log_scale, b.log_scale))
    a, b = _in_units_of(a, top), _in_units_of(b, top)
    return Partial(a.numerator + b.numerator, a.denominator + b.denominator, top)


def merge_along(parts: Partial, axis: int) -> Partial:
    """`merge` for partial results stacked along an axis."""
    top = jax.lax.stop_gradient(parts.log_scale.max(axis, keepdims=True))
    parts = _in_units_of(parts, top)
    return Partial(parts.numerator.sum(axis), parts.denominator.sum(axis), top.squeeze(axis))


def stable_exp(x: Array, visible: Array, axis: int) -> tuple[Array, Array]:
    """exp(x - top) where visible and 0 elsewhere, with `top`, the largest visible x."""
    below_top, top = minus_max(x, visible, axis)
    return jnp.exp(below_top), top


def minus_max(x: Array, visible: Array, axis: int) -> tuple[Array, Array]:
    """x - top where visible and -inf elsewhere, with `top`, the largest visible x."""
    x = jnp.where(visible, x, -jnp.inf)
    top = jnp.maximum(jax.lax.stop_gradient(x).max(axis, keepdims=True), EMPTY)
    return x - top, top


def _in_units_of(part: Partial, top: Array) -> Partial:
    change = part.log_scale - top
    return Partial(times_exp(part.numerator, change), times_exp(part.denominator, change), top)
