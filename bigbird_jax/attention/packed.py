"""Matrices that are laid out once, and perhaps rounded to int8, for all the tokens of a search.

A token reads every weight and does little with it, so its time is set by the bytes that it reads.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from bigbird_jax.attention.backends.native import library
from bigbird_jax.attention.backends.native.operands import floats, nothing
from bigbird_jax.attention.blocks import pad_to_multiple

# The native kernels read whole vectors, of at most this many columns.
VECTOR = 16


@struct.dataclass
class Packed:
    """A matrix [..., E, F]. In int8, each column has a scale, and its largest number is 127."""

    values: Array
    scales_F: Array | None
    columns: int = struct.field(pytree_node=False)
    native: bool = struct.field(pytree_node=False)
    """Whether it is in the layout of csrc/packed.h. Otherwise `values` has the matrix's shape."""
    wanted_R: Array | None = None
    """The rows of a product that matter. The native kernel skips the others."""

    @classmethod
    def of(cls, matrix_ExF: Array, int8: bool, native: bool) -> Self:
        """A layer's weights, for `times`. The native layout cuts them into narrow panels."""
        if not native:
            return cls.whole(matrix_ExF, int8, native)
        columns = matrix_ExF.shape[-1]
        width = 4 * VECTOR if library.instruction_set() == "avx512" else VECTOR
        padded = pad_to_multiple(matrix_ExF, width, axis=-1)
        panels = padded.reshape(*padded.shape[:-1], -1, width).swapaxes(-2, -3)
        return cls.whole(panels, int8, native).replace(columns=columns)  # type: ignore[attr-defined]

    @classmethod
    def whole(cls, matrix_ExF: Array, int8: bool, native: bool) -> Self:
        """The same for matrices that are narrow already, such as a block's keys."""
        columns, scales_F = matrix_ExF.shape[-1], None
        if native:
            matrix_ExF = pad_to_multiple(matrix_ExF.astype(jnp.float32), VECTOR, axis=-1)
        if int8:
            scales_F = jnp.maximum(abs(matrix_ExF.astype(jnp.float32)).max(-2), 1e-30) / 127
            matrix_ExF = jnp.round(matrix_ExF / scales_F[..., None, :]).astype(jnp.int8)
        if int8 and native:
            matrix_ExF = _interleave_rows(pad_to_multiple(matrix_ExF, 2, axis=-2))
        return cls(matrix_ExF, scales_F, columns, native)

    def operands(self) -> list[Array]:
        """The two inputs that stand for it in a kernel's call."""
        return [self.values, nothing() if self.scales_F is None else self.scales_F]

    def times(self, x_RxE: Array) -> Array:
        """x @ matrix, in float32. On the portable path, x may have the matrix's leading axes."""
        if not self.native:
            matrix_ExF = self.values.astype(x_RxE.dtype)
            y_RxF = jnp.matmul(x_RxE, matrix_ExF, preferred_element_type=jnp.float32)
            return y_RxF if self.scales_F is None else y_RxF * self.scales_F[..., None, :]
        wanted_R = nothing(bool) if self.wanted_R is None else self.wanted_R
        width = self.values.shape[-1] if self.scales_F is None else self.scales_F.shape[-1]
        (y_RxF,) = library.call(
            "packed_product",
            [wanted_R, x_RxE.astype(jnp.float32), *self.operands()],
            [floats(len(x_RxE), len(self.values) * width)],
        )
        return y_RxF[:, : self.columns]


def _interleave_rows(x_ExF: Array) -> Array:
    """[..., E / 2, 2 * F], where each column's two numbers lie side by side."""
    # As arithmetic on 16 bits, since XLA transposes single bytes slowly.
    pairs = x_ExF.reshape(*x_ExF.shape[:-2], -1, 2, x_ExF.shape[-1]).astype(jnp.int16)
    joined = (pairs[..., 0, :] & 0xFF) | (pairs[..., 1, :] << 8)
    return jax.lax.collapse(jax.lax.bitcast_convert_type(joined, jnp.int8), -2)
