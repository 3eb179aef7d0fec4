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


class Keys(NamedTuple):
    """One layer's keys and values, [B, L, H, D]."""

    k: Array
    v: Array


class Written(NamedTuple):
    """What one layer keeps of each beam."""

    keys: Keys
    """The key that each of the summary's tokens would end."""
    recent: Keys
    """Of the last tokens, before compression."""


@dataclasses.dataclass(frozen=True)
class DmcaSpec(Spec):
    """Of the decoder."""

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

    def __call__(self, x: Array, mask_BxL: Array, dropout: Dropout) -> tuple[Array, Keys, Array]:
        """The output, the keys before compression, and each document's imbalance of experts."""
        q, keys = self._project(x)
        y = compressed.attend_causally(self.kind, self.config, q, *self.compress(keys))
        x, imbalance_B = self._finish(x, y, mask_BxL, dropout)
        return x, keys, imbalance_B

    def compress(self, keys: Keys) -> Keys:
        """For M, a key for each group of tokens. A last group that is short stays hidden."""
        if self.kind != "M":
            return keys

        def convolve(convolution: Linear, x_BxLxHxD: Array) -> Array:
            groups = jax.vmap(lambda x: to_blocks(x, self.stride))(x_BxLxHxD)
            y = convolution(jax.lax.collapse(groups, 2))
            return y.reshape(*y.shape[:2], *x_BxLxHxD.shape[2:])

        return Keys(
            convolve(self.key_convolution, keys.k), convolve(self.value_convolution, keys.v)
        )

    def start(
        self, keys: Keys, used: Array, beams: int, length: int
    ) -> tuple[Callable[[Array, Array, Written], tuple[Array, Written]], Written]:
        """After an article of `used` tokens: the layer on one token of each beam, and its cache."""

        def last(count: int) -> Keys:
            place = jnp.maximum(used - count + jnp.arange(count), 0)
            return jax.tree.map(lambda x: x[:, place], keys)

        if self.kind == "L":
            article = last(self.config.block_size)
            article_S = used - self.config.block_size + jnp.arange(self.config.block_size)
        else:
            article = self.compress(keys)
            article_S = compressed.key_places(self.kind, self.config, article.k.shape[1])
        key_S = jnp.concatenate([article_S, used + jnp.arange(length)])
        is_real_S = jnp.pad((article_S >= 0) & (article_S < used), (0, length), constant_values=1)
        article = jax.tree.map(lambda x: x[0].swapaxes(0, 1), article)

        def step(x_Kx1xE: Array, position: Array, written: Written) -> tuple[Array, Written]:
            q, new = self._project(x_Kx1xE)
            recent = jax.tree.map(lambda a, b: jnp.hstack([a[:, 1:], b]), written.recent, new)
            write = functools.partial(
                jax.lax.dynamic_update_slice_in_dim, start_index=position, axis=1
            )
            own = jax.tree.map(write, written.keys, self.compress(recent))
            seen_S = compressed.visible(self.kind, self.config, (used + position)[None], key_S)[0]
            y = _attend_step(q[:, 0], article, own, seen_S & is_real_S)[:, None]
            x, _ = self._finish(x_Kx1xE, y, jnp.ones((beams, 1), bool), NO_DROPOUT)
            return x, Written(own, recent)

        empty = jnp.zeros((beams, length, *keys.k.shape[2:]), keys.k.dtype)
        recent = jax.tree.map(lambda x: x.repeat(beams, 0), last(self.stride))
        return step, Written(Keys(empty, empty), recent)

    def _project(self, x: Array) -> tuple[Array, Keys]:
        normed = self.attention_residual.read(x)
        q, k, v = self.attention.qkv(normed, normed)
        return q, Keys(k, v)

    def _finish(self, x: Array, y: Array, mask_BxL: Array, dropout: Dropout) -> tuple[Array, Array]:
        x = self.attention_residual.write(x, dropout.fork(0)(self.attention.join(y)))
        if isinstance(self.mlp, Experts):
            y, weight_BxLxX = self.mlp(self.mlp_residual.read(x))
            imbalance_B = imbalance(weight_BxLxX, mask_BxL)
        else:
            y, imbalance_B = self.mlp(self.mlp_residual.read(x), dropout.fork(1)), jnp.zeros(len(x))
        return self.mlp_residual.write(x, dropout.fork(2)(y)), imbalance_B


def _attend_step(q_KxHxD: Array, article: Keys, own: Keys, visible_S: Array) -> Array:
    """Each beam over the article's keys [H, S, D], which all beams share, and over its own."""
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
    ) -> tuple[Array, list[Keys], Array]:
        """The last layer's output, each layer's keys, and each document's imbalance of experts."""
        x = dropout.fork(self.depth)(self._embed(ids_BxL, jnp.arange(ids_BxL.shape[1])))
        keys, imbalance_B = [], jnp.zeros(len(x))
        for index, layer in enumerate(self._layers()):

            def apply(layer: DecoderLayer, x: Array, index: int = index) -> Any:
                return layer(x, mask_BxL, dropout.fork(index))

            x, own, own_imbalance_B = (jax.checkpoint(apply) if remat else apply)(layer, x)
            keys.append(own)
            imbalance_B += own_imbalance_B
        return x, keys, imbalance_B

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
        """The training loss: the cross-entropy, and a charge on each token for unused experts."""
        x, _, imbalance_B = self(batch.source_BxS, batch.source_mask_BxS, dropout, remat)
        charge = BALANCE_WEIGHT * (imbalance_B * batch.target_mask_BxT.sum(1)).sum()
        return self.summed_loss(x, batch, smoothing) + charge

    def start_decoding(
        self, keys: list[Keys], used: Array, beams: int, length: int
    ) -> tuple[Callable[[Array, Array, list[Written]], tuple[Array, list[Written]]], list[Written]]:
        """After one article of `used` tokens: a function that decodes a token, and its cache."""
        pairs = zip(self._layers(), keys, strict=True)
        started = [layer.start(own, used, beams, length) for layer, own in pairs]

        def step(
            token_1xK: Array, position: Array, cache: list[Written]
        ) -> tuple[Array, list[Written]]:
            x_Kx1xE, updated = self._embed(token_1xK.T, (used + position)[None]), []
            for (apply, _), written in zip(started, cache, strict=True):
                x_Kx1xE, written = apply(x_Kx1xE, position, written)
                updated.append(written)
            return self.logits(x_Kx1xE).swapaxes(0, 1), updated

        return step, [written for _, written in started]

    def _layers(self) -> list[DecoderLayer]:
        return [self.stack[f"layer_{index}"] for index in range(self.depth)]

    def _embed(self, ids_BxL: Array, position_L: Array) -> Array:
        width = self.shape.width
        return self.embedding[...][ids_BxL] * width**0.5 + sinusoids(position_L, width)
