"""The encoder's output as one cross-attention sublayer reads it, in blocks.

R counts the queries of a document: a summary's tokens in training, and beams in a search.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.backends.native import library
from bigbird_jax.attention.backends.native.operands import floats
from bigbird_jax.attention.blocks import pad_to_multiple
from bigbird_jax.attention.graph import listed
from bigbird_jax.attention.packed import VECTOR, Packed
from bigbird_jax.attention.partial import EMPTY, stable_exp


class Read(NamedTuple):
    """Softmax attention over some of the memory's blocks."""

    y_BxRxHxD: Array
    log_weight_BxRxHxM: Array
    """Each listed block's log-sum-exp, and `EMPTY` in an empty slot."""


class Memory(NamedTuple):
    """Keys and values in float32, with 0 at padding."""

    k_BxHxNxSxD: Array
    v_BxHxNxSxD: Array
    mask_BxNxS: Array

    @classmethod
    def of(cls, k_BxLxHxD: Array, v_BxLxHxD: Array, mask_BxL: Array, block_size: int) -> Self:
        """The keys are centred. What they all share moves no attention, but would coarsen int8."""

        def in_blocks(x: Array) -> Array:
            return pad_to_multiple(x, block_size, 1).reshape(len(x), -1, block_size, *x.shape[2:])

        is_real = mask_BxL[:, :, None, None]
        k, v = (jnp.where(is_real, x.astype(jnp.float32), 0) for x in (k_BxLxHxD, v_BxLxHxD))
        mean = k.sum(1, keepdims=True) / jnp.maximum(is_real.sum(1, keepdims=True), 1)
        k, v = (jnp.moveaxis(in_blocks(x), 3, 1) for x in (jnp.where(is_real, k - mean, 0), v))
        return cls(k, v, in_blocks(mask_BxL))

    def logits(self, q_BxRxHxD: Array) -> Array:
        """[B, R, H, N, S], with `EMPTY` at padding."""
        logits = jnp.einsum("brhd,bhnsd->brhns", q_BxRxHxD, self.k_BxHxNxSxD)
        return jnp.where(self.mask_BxNxS[:, None, None], logits, EMPTY)

    def attend(self, logits_BxRxHxNxS: Array, blocks_BxRxHxM: Array) -> Read:
        """The plain way, for training: it has every logit, and hides the unlisted blocks."""
        is_listed = listed(blocks_BxRxHxM, self.mask_BxNxS.shape[1])
        visible = is_listed[..., None] & self.mask_BxNxS[:, None, None]
        weights = _softmax(jax.lax.collapse(logits_BxRxHxNxS, 3), jax.lax.collapse(visible, 3))
        y = jnp.einsum("brhl,bhld->brhd", weights, jax.lax.collapse(self.v_BxHxNxSxD, 2, 4))
        return Read(y, of_blocks(jax.nn.logsumexp(logits_BxRxHxNxS, 4), blocks_BxRxHxM))

    def packed(self, dtype: str, int8: bool, native: bool) -> "PackedMemory":
        """The form that a search reads."""
        k, v = (x.astype(dtype) for x in (self.k_BxHxNxSxD.swapaxes(3, 4), self.v_BxHxNxSxD))
        mask = pad_to_multiple(self.mask_BxNxS, VECTOR if native else 1, 2)
        return PackedMemory(Packed.whole(k, int8, native), Packed.whole(v, int8, native), mask)


class PackedMemory(NamedTuple):
    """A search's beams share it, and a token touches only the blocks that it lists."""

    k_BxHxNxDxS: Packed
    v_BxHxNxSxD: Packed
    mask_BxNxS: Array

    def attend(self, q_BxRxHxD: Array, blocks_BxRxHxM: Array | None, live_B: Array) -> Read:
        """Over the listed blocks, or over all of them, in which case no weights come back."""
        k, v, mask = self
        slots = jnp.zeros((*q_BxRxHxD.shape[:3], 0), jnp.int32)
        slots = slots if blocks_BxRxHxM is None else blocks_BxRxHxM
        if k.native:
            q = q_BxRxHxD.astype(jnp.float32)
            inputs = [live_B, q, *k.operands(), *v.operands(), mask, slots]
            return Read(
                *library.call("attend_memory", inputs, [floats(*q.shape), floats(*slots.shape)])
            )

        def of_head(q_RxD: Array, slots_RxM: Array, k: Packed, v: Packed, mask_NxS: Array) -> Read:
            if blocks_BxRxHxM is None:
                return Read(_attend_blocks(q_RxD, k, v, mask_NxS)[0], slots_RxM.astype(jnp.float32))

            def of_query(q_D: Array, blocks_M: Array) -> Read:
                own_k, own_v, mask_MxS = jax.tree.map(lambda x: x[blocks_M], (k, v, mask_NxS))
                mask_MxS &= blocks_M[:, None] >= 0
                y_1xD, logits_1xMxS = _attend_blocks(q_D[None], own_k, own_v, mask_MxS)
                return Read(y_1xD[0], jax.nn.logsumexp(logits_1xMxS[0], 1))

            return jax.vmap(of_query)(q_RxD, slots_RxM)

        return jax.vmap(jax.vmap(of_head, (1, 1, 0, 0, None), 1))(q_BxRxHxD, slots, k, v, mask)


def of_blocks(log_weight_N: Array, blocks_M: Array) -> Array:
    """[..., M]: the listed blocks' entries, with `EMPTY` in an empty slot."""
    return jnp.where(blocks_M >= 0, jnp.take_along_axis(log_weight_N, blocks_M, -1), EMPTY)


def _attend_blocks(q_RxD: Array, k: Packed, v: Packed, mask_NxS: Array) -> tuple[Array, Array]:
    """The output, [R, D], and the logits, [R, N, S]."""
    logits_RxNxS = jnp.where(mask_NxS, k.times(q_RxD).swapaxes(0, 1), EMPTY)
    weights_RxL = _softmax(jax.lax.collapse(logits_RxNxS, 1), mask_NxS.ravel())
    weights_NxRxS = weights_RxL.reshape(logits_RxNxS.shape).swapaxes(0, 1)
    return v.times(weights_NxRxS.astype(q_RxD.dtype)).sum(0), logits_RxNxS


def _softmax(logits: Array, visible: Array) -> Array:
    """Along the last axis, and 0 where nothing is visible."""
    weights, _ = stable_exp(logits, visible, axis=-1)
    # The largest weight is 1, so only an empty row sums to less.
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total > 0, total, 1)
