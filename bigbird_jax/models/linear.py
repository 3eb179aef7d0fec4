"""Matrix products in the model's precision, over weights that stay in float32."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from bigbird_jax.attention.packed import Packed
from bigbird_jax.config import Architecture

T = TypeVar("T")


class Linear(nnx.Linear):
    """A linear layer that multiplies the variance of its input by `gain`.

    A `wide` one returns float32. Those that write to the residual stream are, since T5's values
    there lie beyond float16's range.
    """

    kernel: Any
    """A parameter, until `pack_kernels` replaces it."""

    def __init__(
        self,
        shape: Architecture,
        size: tuple[int, int],
        precision: str,
        rngs: nnx.Rngs,
        gain: float = 1,
        wide: bool = False,
    ) -> None:
        init = nnx.initializers.variance_scaling(gain, "fan_in", "uniform")
        super().__init__(
            *size, use_bias=shape.use_bias, dtype=precision, kernel_init=init, rngs=rngs
        )
        self.wide = wide

    def __call__(self, x: Array, out_sharding: None = None) -> Array:
        y = by_rows(self._product, x.astype(self.dtype))
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)

    def _product(self, x_RxE: Array) -> Array:
        if isinstance(self.kernel, Packed):
            return self.kernel.times(x_RxE).astype(jnp.float32 if self.wide else self.dtype)
        kernel = self.kernel[...].astype(self.dtype)
        return wide_product(x_RxE, kernel, 0) if self.wide else x_RxE @ kernel


def by_rows(function: Callable[[Array], Array], x: Array) -> Array:
    """A function of each token's vector, applied to the tokens as one matrix.

    With more axes, XLA's CPU backend transposes or sums slowly for the weights' gradients.
    """
    return function(jax.lax.collapse(x, 0, -1)).reshape(*x.shape[:-1], -1)


def pack_kernels(module: T, int8: bool, native: bool) -> T:
    """A copy of the module, with each linear layer's weights packed for a search."""
    copy = jax.tree.map(lambda x: x, module)
    for _, layer in list(nnx.iter_modules(copy)):
        if isinstance(layer, Linear):
            layer.kernel = nnx.data(Packed.of(layer.kernel[...].astype(layer.dtype), int8, native))
    return copy


def for_rows(module: T, wanted_R: Array) -> T:
    """A copy of the module, whose packed layers may skip the tokens that are not wanted."""

    def is_packed(x: Any) -> bool:
        return isinstance(x, Packed)

    return jax.tree.map(
        lambda x: x.replace(wanted_R=wanted_R) if is_packed(x) else x, module, is_leaf=is_packed
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def wide_product(x: Array, matrix: Array, axis: int) -> Array:
    """In float32: the last axis of x, contracted with an axis of a matrix of the same type."""
    return jnp.tensordot(x, matrix, (-1, axis), preferred_element_type=jnp.float32)


@wide_product.defjvp
def _narrow_tangent(
    axis: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # JAX's own rule would meet a float32 cotangent, and run both backward products in float32.
    (x, matrix), (dx, dmatrix) = primals, tangents
    tangent = jnp.tensordot(dx, matrix, (-1, axis)) + jnp.tensordot(x, dmatrix, (-1, axis))
    return wide_product(x, matrix, axis), tangent.astype(jnp.float32)
