"""XLNet (Yang et al. 2019): two streams over a segment, and a memory of M earlier tokens."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from bigbird_jax.attention.mixers.softmax_kernel import softmax_attention
from bigbird_jax.config import Architecture
from bigbird_jax.config.schema import XLNetConfig
from bigbird_jax.models.layers import NO_DROPOUT, Dropout, FeedForward, Projections, Residual
from bigbird_jax.models.linear import Linear, by_rows, wide_product
from bigbird_jax.models.positions import sinusoids
from bigbird_jax.models.spec import Spec, cross_entropy

# What a model from scratch has, whatever model.architecture says. Its sizes come from there.
FORM: dict[str, Any] = {
    "activation": "gelu",
    "gated_mlp": False,
    "use_bias": True,
    "bias_free_attention": True,
    "norm": "layer",
    "norm_position": "post",
    "scale_queries": True,
}


class Permuted(NamedTuple):
    """A segment, the tokens before it, and its targets in the order in which they are predicted."""

    context_BxM: Any
    context_mask_BxM: Any
    """Padding is on the left here, so that the last token lies next to the segment."""
    source_BxS: Any
    source_mask_BxS: Any
    place_BxT: Any
    target_mask_BxT: Any


class SegmentMemory(NamedTuple):
    """Each layer's input at the last M tokens."""

    states_YxBxMxE: Array
    mask_BxM: Array


class Streams(NamedTuple):
    """The last layer's two streams, and the memory for the next segment."""

    content_BxSxE: Array
    query_BxTxE: Array
    memory: SegmentMemory


@dataclasses.dataclass(frozen=True)
class XLNetSpec(Spec):
    """XLNet's settings. Its depth is the shape's `encoder_layers`."""

    shape: Architecture
    config: XLNetConfig
    seed: int = 0
    precision: str = "float32"

    @property
    def num_targets(self) -> int:
        """How many tokens of a full segment are predicted."""
        return math.ceil(self.config.segment / self.config.predict_one_in)

    def build(self, rngs: nnx.Rngs) -> "XLNet":
        return XLNet(self, rngs)

    def largest_batch(self) -> Permuted:
        lengths = self.config.memory, self.config.segment, self.num_targets
        context, source, place = (jnp.zeros((1, length), jnp.int32) for length in lengths)
        return Permuted(context, context == 0, source, source == 0, place, place == 0)


class RelativeLayer(nnx.Module):
    """Transformer-XL's layer (Dai et al. 2019, section 3.3), which the two streams share."""

    def __init__(self, shape: Architecture, precision: str, rngs: nnx.Rngs) -> None:
        self.attention = Projections(shape, precision, rngs)
        size = shape.width, shape.num_heads * shape.head_dim
        self.position = Linear(dataclasses.replace(shape, use_bias=False), size, precision, rngs)
        self.content_bias = nnx.Param(jnp.zeros((shape.num_heads, shape.head_dim)))
        self.position_bias = nnx.Param(jnp.zeros((shape.num_heads, shape.head_dim)))
        self.mlp = FeedForward(shape, precision, rngs)
        self.attention_residual, self.mlp_residual = Residual(shape, rngs), Residual(shape, rngs)

    def __call__(
        self,
        x_BxQxE: Array,
        keys_BxKxE: Array,
        place_BxQ: Array,
        visible_BxQxK: Array,
        length: int,
        dropout: Dropout,
    ) -> Array:
        """[B, Q, E]: queries at places in a segment of this length, over the memory and it."""
        attention, num_keys = self.attention, keys_BxKxE.shape[1]
        q, k, v = (x.astype(jnp.float32) for x in attention.qkv(x_BxQxE, keys_BxKxE))
        # Every distance from a query back to a key, longest first, so that a query's are a slice.
        distances = sinusoids(jnp.arange(num_keys - 1, -length, -1), x_BxQxE.shape[2], halves=True)
        r_RxHxD = attention.heads(self.position, distances[None])[0].astype(jnp.float32)
        by_position = (q + self.position_bias[...]) * attention.scale
        scores_BxQxHxR = jnp.einsum("bqhd,rhd->bqhr", by_position, r_RxHxD)
        shift = jax.vmap(jax.vmap(lambda x, i: jax.lax.dynamic_slice_in_dim(x, i, num_keys, 1)))
        bias_BxHxQxK = shift(scores_BxQxHxR, length - 1 - place_BxQ).swapaxes(1, 2)
        bias_BxHxQxK = jnp.where(visible_BxQxK[:, None], bias_BxHxQxK, -jnp.inf)
        by_content = (q + self.content_bias[...]) * attention.scale
        q, k, v = (x.swapaxes(1, 2) for x in (by_content, k, v))
        y_BxQxHxD = softmax_attention(None, q, k, v, bias_BxHxQxK).swapaxes(1, 2)
        x = self.attention_residual.write(x_BxQxE, dropout.fork(0)(attention.join(y_BxQxHxD)))
        return self.mlp_residual.write(x, dropout.fork(2)(self.mlp(x, dropout.fork(1))))


class XLNet(nnx.Module):
    """The content stream reads tokens. The query stream knows only where its target is."""

    def __init__(self, spec: XLNetSpec, rngs: nnx.Rngs) -> None:
        self.shape = shape = spec.shape
        self.precision = spec.precision
        std = shape.width**-0.5
        self.embedding = nnx.Param(std * rngs.params.normal((shape.vocab_size, shape.width)))
        self.query_start = nnx.Param(std * rngs.params.normal((shape.width,)))
        self.logit_bias = nnx.Param(jnp.zeros(shape.vocab_size))
        build = jax.vmap(lambda key: RelativeLayer(shape, spec.precision, nnx.Rngs(key)))
        self.stack = nnx.Dict(layers=build(jax.random.split(rngs.params(), shape.encoder_layers)))

    def empty_memory(self, batch: int, length: int) -> SegmentMemory:
        """A memory with room for `length` tokens, and none in it."""
        states = jnp.zeros((self.shape.encoder_layers, batch, length, self.shape.width))
        return SegmentMemory(states, jnp.zeros((batch, length), bool))

    def __call__(
        self,
        ids_BxS: Array,
        mask_BxS: Array,
        memory: SegmentMemory,
        targets: tuple[Array, Array] | None = None,
        dropout: Dropout = NO_DROPOUT,
        remat: bool = False,
    ) -> Streams:
        """Reads a segment. `targets` are places [B, T] in the order of prediction, and their mask.

        A token's turn is its rank in the factorisation order. The targets have turns from 1 on.
        The other tokens have turn 0, and so all see one another.
        """
        (batch, length), kept = ids_BxS.shape, memory.mask_BxM.shape[1]
        place_BxT, is_target_BxT = targets or (ids_BxS[:, :0], mask_BxS[:, :0])
        turn_BxT = jnp.where(is_target_BxT, 1 + jnp.arange(place_BxT.shape[1]), 0)
        turn_BxS = jnp.zeros_like(ids_BxS).at[jnp.arange(batch)[:, None], place_BxT].max(turn_BxT)
        # Equations 7 and 8: the content stream sees up to its own turn, and the query stream less.
        latest_BxQ = jnp.hstack([turn_BxS, jnp.maximum(turn_BxT - 1, 0)])
        turn_BxK = jnp.pad(turn_BxS, ((0, 0), (kept, 0)))
        mask_BxK = jnp.hstack([memory.mask_BxM, mask_BxS])
        visible_BxQxK = mask_BxK[:, None] & (turn_BxK[:, None] <= latest_BxQ[:, :, None])
        place_BxQ = jnp.hstack([jnp.broadcast_to(jnp.arange(length), ids_BxS.shape), place_BxT])

        def apply(x: Array, inputs: tuple[RelativeLayer, Array, Array]) -> tuple[Array, Array]:
            layer, earlier_BxMxE, index = inputs
            keys = jnp.hstack([jax.lax.stop_gradient(earlier_BxMxE), x[:, :length]])
            y = layer(x, keys, place_BxQ, visible_BxQxK, length, dropout.fork(index))
            return y, keys[:, length:]

        depth = self.shape.encoder_layers
        queries = jnp.broadcast_to(self.query_start[...], (*place_BxT.shape, self.shape.width))
        x, states = jax.lax.scan(
            jax.checkpoint(apply, prevent_cse=False) if remat else apply,
            dropout.fork(depth)(jnp.hstack([self.embedding[...][ids_BxS], queries])),
            (self.stack["layers"], memory.states_YxBxMxE, jnp.arange(depth)),
        )
        x = dropout.fork(depth + 1)(x)
        return Streams(x[:, :length], x[:, length:], SegmentMemory(states, mask_BxK[:, length:]))

    def logits(self, query_BxTxE: Array) -> Array:
        """[B, T, V], of each target's own token."""
        output_VxE, x = (y.astype(self.precision) for y in (self.embedding[...], query_BxTxE))
        return by_rows(lambda x: wide_product(x, output_VxE, 1), x) + self.logit_bias[...]

    def loss(self, batch: Permuted, smoothing: float, dropout: Dropout, remat: bool) -> Array:
        """Equation 5, with the context as the memory."""
        memory = self.empty_memory(*batch.context_BxM.shape)
        if batch.context_BxM.size:
            memory = self(batch.context_BxM, batch.context_mask_BxM, memory).memory
        memory, targets = jax.lax.stop_gradient(memory), (batch.place_BxT, batch.target_mask_BxT)
        streams = self(batch.source_BxS, batch.source_mask_BxS, memory, targets, dropout, remat)
        target_BxT = jnp.take_along_axis(batch.source_BxS, batch.place_BxT, axis=1)
        logits = self.logits(streams.query_BxTxE)
        return cross_entropy(logits, target_BxT, batch.target_mask_BxT, smoothing)
