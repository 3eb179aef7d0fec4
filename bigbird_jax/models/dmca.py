"""T-D and T-DMCA (Liu et al. 2018): one decoder over an article, a separator and the summary."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from bigbird_jax.attention import compressed
from bigbird_jax.attention.blocks import to_blocks
from bigbird_jax.config import Architecture
from bigbird_jax.config.schema import DmcaConfig
from bigbird_jax.models.experts import Experts, imbalance
from bigbird_jax.models.layers import NO_DROPOUT, Dropout, FeedForward, Projections, Residual, norm
from bigbird_jax.models.linear import Linear, by_rows, wide_product
from bigbird_jax.models.positions import sinusoids
from bigbird_jax.models.spec import Spec, cross_entropy

BALANCE_WEIGHT = 0.01
# The logits of a whole article would take more memory than all else.
LOGITS_AT_ONCE = 512


class Sequences(NamedTuple):
    """Tokens, and the token after each. Padding is on the right."""

    source_BxS: Any
    source_mask_BxS: Any
    target_BxT: Any
    target_mask_BxT: Any


class KV(NamedTuple):
    """One layer's keys and values, each [B, L, H, D]."""

    k: Array
    v: Array


class LayerCache(NamedTuple):
    """What one layer keeps of each beam while it decodes."""

    summary: KV
    """At each of the summary's places, the key of the group of tokens that ends there."""
    recent: KV
    """Of the last group of tokens, before compression."""


# (x_Kx1xE, its place in the summary, the cache) -> the layer's output, and the new cache
LayerStep = Callable[[Array, Array, LayerCache], tuple[Array, LayerCache]]


@dataclasses.dataclass(frozen=True)
class DmcaSpec(Spec):
    """The decoder's settings. `max_length` is that of the article and the summary together."""

    shape: Architecture
    config: DmcaConfig
    max_length: int
    seed: int = 0
    precision: str = "float32"

    def build(self, rngs: nnx.Rngs) -> "Decoder":
        return Decoder(self, rngs)

    def largest_batch(self) -> Sequences:
        ids = jnp.zeros((1, self.max_length), jnp.int32)
        return Sequences(ids, ids == 0, ids, ids == 0)


class DecoderLayer(nnx.Module):
    """Attention of one kind, then a feed-forward sublayer or a mixture of them."""

    def __init__(self, spec: DmcaSpec, index: int, rngs: nnx.Rngs) -> None:
        shape, config, precision = spec.shape, spec.config, spec.precision
        self.kind, self.config = config.layers[index], config
        self.stride = compressed.stride(self.kind, config)
        self.attention = Projections(shape, precision, rngs)
        if self.kind == "M":
            # A convolution whose stride is its kernel's size is a linear layer over each group.
            inner = shape.num_heads * shape.head_dim
            self.key_convolution = Linear(shape, (self.stride * inner, inner), precision, rngs)
            self.value_convolution = Linear(shape, (self.stride * inner, inner), precision, rngs)
        has_experts = config.experts and index == len(config.layers) // 2
        self.mlp = (
            Experts(shape, config.experts, config.experts_used, precision, rngs)
            if has_experts
            else FeedForward(shape, precision, rngs)
        )
        self.attention_residual, self.mlp_residual = Residual(shape, rngs), Residual(shape, rngs)

    def __call__(self, x: Array, mask_BxL: Array, dropout: Dropout) -> tuple[Array, KV, Array]:
        """The output [B, L, E], the keys and values before compression, and `imbalance` [B]."""
        q, kv = self._project(x)
        y = compressed.attend_causally(self.kind, self.config, q, *self.compress(kv))
        x, imbalance_B = self._after_attention(x, y, mask_BxL, dropout)
        return x, kv, imbalance_B

    def compress(self, kv: KV) -> KV:
        """For M, a key for each group of tokens. A last group that is short stays hidden."""
        if self.kind != "M":
            return kv

        def convolve(convolution: Linear, x_BxLxHxD: Array) -> Array:
            groups = jax.vmap(lambda x: to_blocks(x, self.stride))(x_BxLxHxD)
            y = convolution(jax.lax.collapse(groups, 2))
            return y.reshape(*y.shape[:2], *x_BxLxHxD.shape[2:])

        return KV(convolve(self.key_convolution, kv.k), convolve(self.value_convolution, kv.v))

    def start(self, kv: KV, used: Array, beams: int, length: int) -> tuple[LayerStep, LayerCache]:
        """The step, and its first cache, for `length` tokens after an article of `used` tokens."""

        def last_tokens(count: int) -> KV:
            place = jnp.maximum(used - count + jnp.arange(count), 0)
            return jax.tree.map(lambda x: x[:, place], kv)

        if self.kind == "L":
            article = last_tokens(self.config.block_size)
            article_S = used - self.config.block_size + jnp.arange(self.config.block_size)
        else:
            article = self.compress(kv)
            article_S = compressed.key_places(self.kind, self.config, article.k.shape[1])
        key_S = jnp.concatenate([article_S, used + jnp.arange(length)])
        is_real_S = jnp.pad((article_S >= 0) & (article_S < used), (0, length), constant_values=1)
        article = jax.tree.map(lambda x: x[0].swapaxes(0, 1), article)

        def step(x_Kx1xE: Array, position: Array, cache: LayerCache) -> tuple[Array, LayerCache]:
            def write(old: Array, new: Array) -> Array:
                return jax.lax.dynamic_update_slice_in_dim(old, new, position, axis=1)

            q, kv = self._project(x_Kx1xE)
            recent = jax.tree.map(lambda old, new: jnp.hstack([old[:, 1:], new]), cache.recent, kv)
            summary = jax.tree.map(write, cache.summary, self.compress(recent))
            seen_S = compressed.visible(self.kind, self.config, (used + position)[None], key_S)[0]
            y = _attend_step(q[:, 0], article, summary, seen_S & is_real_S)[:, None]
            x, _ = self._after_attention(x_Kx1xE, y, jnp.ones((beams, 1), bool), NO_DROPOUT)
            return x, LayerCache(summary, recent)

        empty = jnp.zeros((beams, length, *kv.k.shape[2:]), kv.k.dtype)
        recent = jax.tree.map(lambda x: x.repeat(beams, 0), last_tokens(self.stride))
        return step, LayerCache(KV(empty, empty), recent)

    def _project(self, x: Array) -> tuple[Array, KV]:
        normed = self.attention_residual.read(x)
        q, k, v = self.attention.qkv(normed, normed)
        return q, KV(k, v)

    def _after_attention(
        self, x: Array, y: Array, mask_BxL: Array, dropout: Dropout
    ) -> tuple[Array, Array]:
        x = self.attention_residual.write(x, dropout.fork(0)(self.attention.join(y)))
        if isinstance(self.mlp, Experts):
            y, weight_BxLxX = self.mlp(self.mlp_residual.read(x))
            imbalance_B = imbalance(weight_BxLxX, mask_BxL)
        else:
            y, imbalance_B = self.mlp(self.mlp_residual.read(x), dropout.fork(1)), jnp.zeros(len(x))
        return self.mlp_residual.write(x, dropout.fork(2)(y)), imbalance_B


def _attend_step(q_KxHxD: Array, article: KV, own: KV, visible_S: Array) -> Array:
    """[K, H, D]: each beam over the article's keys [H, S, D], which all share, and its own."""
    wide = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    logits = [wide("khd,hsd->hks", q_KxHxD, article.k), wide("khd,kthd->hkt", q_KxHxD, own.k)]
    weight = jax.nn.softmax(jnp.dstack(logits) * q_KxHxD.shape[2] ** -0.5, where=visible_S)
    of_article, of_own = jnp.split(weight.astype(own.v.dtype), [article.k.shape[1]], axis=2)
    return wide("hks,hsd->khd", of_article, article.v) + wide("hkt,kthd->khd", of_own, own.v)


class Decoder(nnx.Module):
    """Tokens in, and the logits of each next token out."""

    def __init__(self, spec: DmcaSpec, rngs: nnx.Rngs) -> None:
        self.shape = shape = spec.shape
        self.precision = spec.precision
        self.depth = len(spec.config.layers)
        size = shape.vocab_size, shape.width
        self.embedding = nnx.Param(shape.width**-0.5 * rngs.params.normal(size))
        # The layers differ in shape, so they cannot be stacked.
        self.stack = nnx.Dict(
            {f"layer_{i}": DecoderLayer(spec, i, rngs) for i in range(self.depth)}
        )
        self.final_norm = norm(shape, rngs) if shape.norm_position == "pre" else None

    def __call__(
        self, ids_BxL: Array, mask_BxL: Array, dropout: Dropout = NO_DROPOUT, remat: bool = False
    ) -> tuple[Array, list[KV], Array]:
        """The last layer's output [B, L, E], each layer's keys and values, and `imbalance` [B]."""
        x = dropout.fork(self.depth)(self._embed(ids_BxL, jnp.arange(ids_BxL.shape[1])))
        kvs, total_imbalance_B = [], jnp.zeros(len(x))
        for index, layer in enumerate(self._layers()):
            apply = functools.partial(layer, mask_BxL=mask_BxL, dropout=dropout.fork(index))
            x, kv, imbalance_B = (jax.checkpoint(apply) if remat else apply)(x)
            kvs.append(kv)
            total_imbalance_B += imbalance_B
        return x, kvs, total_imbalance_B

    def logits(self, x_BxLxE: Array) -> Array:
        """[B, L, V], from the last layer's output."""
        x = x_BxLxE if self.final_norm is None else by_rows(self.final_norm, x_BxLxE)
        output_VxE = self.embedding[...].astype(self.precision)
        return by_rows(lambda x: wide_product(x, output_VxE, 1), x.astype(self.precision))

    def summed_loss(self, x_BxLxE: Array, batch: Sequences, smoothing: float = 0) -> Array:
        """The cross-entropy of the batch's targets, from the last layer's output."""
        size = min(LOGITS_AT_ONCE, x_BxLxE.shape[1])
        chunks = [
            jax.vmap(lambda row: to_blocks(row, size), out_axes=1)(x)
            for x in (x_BxLxE, batch.target_BxT, batch.target_mask_BxT)
        ]

        def of_chunk(chunk: list[Array]) -> Array:
            return cross_entropy(self.logits(chunk[0]), chunk[1], chunk[2], smoothing)

        return jax.lax.map(jax.checkpoint(of_chunk, prevent_cse=False), chunks).sum()

    def loss(self, batch: Sequences, smoothing: float, dropout: Dropout, remat: bool) -> Array:
        """The training loss: the cross-entropy, and a penalty on each token for unused experts."""
        x, _, imbalance_B = self(batch.source_BxS, batch.source_mask_BxS, dropout, remat)
        penalty = BALANCE_WEIGHT * (imbalance_B * batch.target_mask_BxT.sum(1)).sum()
        return self.summed_loss(x, batch, smoothing) + penalty

    def start_decoding(
        self, kvs: list[KV], used: Array, beams: int, length: int
    ) -> tuple[Callable[..., tuple[Array, list[LayerCache]]], list[LayerCache]]:
        """After one article of `used` tokens: a function that decodes a token, and its cache."""
        pairs = zip(self._layers(), kvs, strict=True)
        started = [layer.start(kv, used, beams, length) for layer, kv in pairs]

        def step(token_1xK: Array, position: Array, caches: list[LayerCache]) -> tuple[Array, Any]:
            x_Kx1xE, updated = self._embed(token_1xK.T, (used + position)[None]), []
            for (layer_step, _), cache in zip(started, caches, strict=True):
                x_Kx1xE, cache = layer_step(x_Kx1xE, position, cache)
                updated.append(cache)
            return self.logits(x_Kx1xE).swapaxes(0, 1), updated

        return step, [cache for _, cache in started]

    def _layers(self) -> list[DecoderLayer]:
        return [self.stack[f"layer_{index}"] for index in range(self.depth)]

    def _embed(self, ids_BxL: Array, position_L: Array) -> Array:
        width = self.shape.width
        return self.embedding[...][ids_BxL] * width**0.5 + sinusoids(position_L, width)
