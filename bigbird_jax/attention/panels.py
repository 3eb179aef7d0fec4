"""Products of a few rows with a large matrix, which beam search makes for every token.

XLA's CPU library copies the right operand of each product into panels as wide as its kernel,
unless it is one already. With few rows, that copy takes as long as the product. Elsewhere these are
plain products.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array


def kernel_width(info: Path = Path("/proc/cpuinfo")) -> int:
    """The columns in a panel: 16 with AVX2 alone, and 64 with AVX-512 or on an unmeasured CPU."""
    flags = info.read_text().partition("\n\n")[0].split() if info.exists() else []
    return 16 if "avx2" in flags and "avx512f" not in flags else 64


WIDTH = kernel_width()


def are_few(rows: int) -> bool:
    """Whether that copy is worth avoiding. A single row takes another route, which makes none."""
    return 1 < rows <= 16 and jax.default_backend() == "cpu"


@struct.dataclass
class Panels:
    """A matrix [..., E, F], laid out once for many products."""

    matrix: Array
    columns: int | None = struct.field(pytree_node=False, default=None)
    """F, if the matrix is cut into panels [..., N, E, WIDTH]."""

    @classmethod
    def of(cls, matrix_ExF: Array, rows: int) -> Self:
        """The matrix, ready for products with this many rows."""
        *leading, columns = matrix_ExF.shape
        if not are_few(rows) or columns <= WIDTH:
            return cls(matrix_ExF)
        padded = jnp.pad(matrix_ExF, [(0, 0)] * len(leading) + [(0, -columns % WIDTH)])
        return cls(padded.reshape(*leading, -1, WIDTH).swapaxes(-2, -3), columns)

    def multiply_left(self, x_RxE: Array) -> Array:
        """x @ matrix, in float32, for an x with the matrix's leading axes."""
        x_RxE = x_RxE.astype(self.matrix.dtype)
        if self.columns is None:
            return _product(x_RxE, self.matrix)
        size = self.matrix.shape[:-2] + x_RxE.shape[-2:]
        y_NxRxW = _in_this_order(jnp.broadcast_to(x_RxE[..., None, :, :], size), self.matrix)
        return jax.lax.collapse(y_NxRxW.swapaxes(-2, -3), -2)[..., : self.columns]


def times_transposed(matrix_FxE: Array, rows: int) -> Callable[[Array], Array]:
    """x_RxE -> x @ matrix.T, in float32, for a matrix so tall that each panel's x would be dear."""
    if not are_few(rows):
        # Transposed once, since a single row reads long rows twice as fast as short ones.
        return Panels(matrix_FxE.T).multiply_left
    return lambda x_RxE: _in_this_order(matrix_FxE, jax.lax.optimization_barrier(x_RxE.T)).T


def _product(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _in_this_order(left: Array, right: Array) -> Array:
    # XLA would fold a later transposition into the product, by swapping its operands.
    return jax.lax.optimization_barrier(_product(left, right))
