"""`mixers.aft` over listed blocks, with each exponential taken once, before any is gathered."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.bias import RelativeBias, blocks_within
from bigbird_jax.attention.head import Blocks, Measure, T, side_by_side
from bigbird_jax.attention.mixers import (
    EMPTY,
    Partial,
    Weight,
    exp_bias,
    merge,
    merge_along,
    stable_exp,
)
from bigbird_jax.attention.products import matmul


class Content(NamedTuple):
    """What AFT sums, in units of each block's largest key: exp(K - top) V, and exp(K - top)."""

    weighted_NxSxD: Array
    weight_NxSxD: Array
    top_Nx1xD: Array

    def sums(self) -> Partial:
        """[N, 1, D]: each block as a whole, with no bias and no gate."""
        numerator, denominator = (x.sum(1, keepdims=True) for x in self[:2])
        return Partial(numerator, denominator, self.top_Nx1xD)


def content_of(blocks: Blocks) -> Content:
    """Of the real keys."""
    weight_NxSxD, top_Nx1xD = stable_exp(blocks.k, blocks.mask[:, :, None], axis=1)
    return Content(weight_NxSxD * blocks.v, weight_NxSxD, top_Nx1xD)


def mix_rows(blocks: Blocks, rows_N: Array, columns_NxM: Array) -> Partial:
    """As `Blocks.mix_rows`. A block beyond the bias's reach needs no product, only its sums."""
    content, reach = content_of(blocks), blocks.bias.reach
    near = len(blocks.mask) if reach is None else blocks_within(reach, blocks.mask.shape[1])
    if columns_NxM.shape[1] <= 2 * near + 1:
        return _gated(blocks, rows_N, _by_products(blocks, content, rows_N, columns_NxM))

    is_listed_NxM, offset_NxM = columns_NxM >= 0, columns_NxM - rows_N[:, None]
    offset_K = jnp.arange(-near, near + 1)
    times_NxK = ((offset_NxM[:, :, None] == offset_K) & is_listed_NxM[:, :, None]).sum(1)
    band_NxK = jnp.where(times_NxK > 0, rows_N[:, None] + offset_K, -1)
    band = _by_products(blocks, content, rows_N, band_NxK, times_NxK)

    is_far = (is_listed_NxM & (abs(offset_NxM) > near))[:, :, None, None]
    weight = is_far * exp_bias(blocks.bias.far())[(offset_NxM > 0).astype(int)][:, :, None, None]
    numerator, denominator, top = (x[jnp.maximum(columns_NxM, 0)] for x in content.sums())
    cells = Partial(weight * numerator, weight * denominator, jnp.where(is_far, top, EMPTY))
    return _gated(blocks, rows_N, merge(band, merge_along(cells, axis=1)))


def weigh_cells(
    blocks: Blocks, rows_N: Array, columns_NxM: Array, measure: Measure[T]
) -> tuple[Partial, T]:
    """As `Blocks.weigh_cells`."""
    content = content_of(blocks)

    def mix(rows_N: Array, columns_NxM: Array) -> tuple[Partial, T]:
        index_NxM, position, scale, top = _factors(blocks, content, rows_N, columns_NxM)
        weighted_NxSxD = jax.lax.collapse(content.weighted_NxSxD[index_NxM] * scale, 1, 3)
        cells_NxMxTxD = matmul(position, content.weight_NxSxD[index_NxM] * scale)
        numerator = matmul(side_by_side(position), weighted_NxSxD)
        total = _gated(blocks, rows_N, Partial(numerator, cells_NxMxTxD.sum(1), top[:, 0]))
        return total, measure(rows_N, total, Weight(cells_NxMxTxD, top))

    return blocks.in_chunks(mix, rows_N, columns_NxM)


def _by_products(
    blocks: Blocks, content: Content, rows_N: Array, columns_NxM: Array, times_NxM: Array | int = 1
) -> Partial:
    """Before the gate. One product gives both sums."""
    both_NxSxD = jnp.concatenate(content[:2], axis=2)

    def mix(rows_N: Array, columns_NxM: Array, times_NxM: Array) -> Partial:
        index_NxM, position, scale, top = _factors(blocks, content, rows_N, columns_NxM)
        scaled = both_NxSxD[index_NxM] * jnp.tile(scale * times_NxM[:, :, None, None], 2)
        sums = matmul(side_by_side(position), jax.lax.collapse(scaled, 1, 3))
        numerator, denominator = jnp.split(sums, 2, axis=2)
        return Partial(numerator, denominator, top[:, 0])

    return blocks.in_chunks(
        mix, rows_N, columns_NxM, jnp.broadcast_to(times_NxM, columns_NxM.shape)
    )


def _factors(
    blocks: Blocks, content: Content, rows_N: Array, columns_NxM: Array
) -> tuple[Array, Array, Array, Array]:
    """Each cell's block, its exp(w), and its factor into its row's units; and those units."""
    index_NxM, is_listed = jnp.maximum(columns_NxM, 0), columns_NxM[:, :, None, None] >= 0
    where = rows_N, index_NxM, blocks.mask.shape[1]
    if isinstance(blocks.bias, RelativeBias):
        position_NxMxTxS = RelativeBias(exp_bias(blocks.bias.table)).tiles(*where)
    else:
        position_NxMxTxS = exp_bias(blocks.bias.tiles(*where))
    return index_NxM, position_NxMxTxS, *stable_exp(content.top_Nx1xD[index_NxM], is_listed, axis=1)


def _gated(blocks: Blocks, rows_N: Array, sums: Partial) -> Partial:
    return sums._replace(numerator=jax.nn.sigmoid(blocks.q[rows_N]) * sums.numerator)
