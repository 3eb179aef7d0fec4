"""A model under full attention, and what each of its encoder's layers reads."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention import BlockPattern, Head, attend
from bigbird_jax.attention.api import find_mixer, query_scale
from bigbird_jax.attention.bias import Bias, NoBias
from bigbird_jax.attention.sparse import head_keys
from bigbird_jax.config import AttentionConfig
from bigbird_jax.data.batches import Batch
from bigbird_jax.models.transformer import ModelSpec, Params


class LayerInputs(NamedTuple):
    """One encoder layer's attention over one document. The queries are scaled already."""

    q_LxHxD: Array
    k_LxHxD: Array
    v_LxHxD: Array
    mask_L: Array
    bias: Bias
    layer: Array


class Probe:
    """Runs one set of weights under any of the encoder's graphs."""

    def __init__(self, spec: ModelSpec, params: Params) -> None:
        self.params, self.mixer = params, find_mixer(spec.attention.mixer)
        self.spec = self._under(spec, dataclasses.replace(spec.attention, graph="dense"))
        self._forward = jax.jit(self._log_probabilities, static_argnums=0)
        self._project = jax.jit(self._layer_inputs)

    def read(self, batch: Batch) -> tuple[Array, Iterator[LayerInputs]]:
        """Under full attention: the reference's log-probabilities, and each layer's inputs."""
        log_p_TxV, x_Yx1xLxE = self._forward(self.spec, self.params, batch)
        mask_L = batch.source_mask_BxS[0]
        return log_p_TxV, (
            self._project(self.params, x, mask_L, y) for y, x in enumerate(x_Yx1xLxE)
        )

    def divergence(self, attention: AttentionConfig, batch: Batch, log_p_TxV: Array) -> float:
        """KL(full attention, this attention) of the next token, as a mean over the reference."""
        log_q_TxV, _ = self._forward(self._under(self.spec, attention), self.params, batch)
        return float(_mean_divergence(log_p_TxV, log_q_TxV, batch.target_mask_BxT[0]))

    def attend(self, attention: AttentionConfig, inputs: LayerInputs) -> Array:
        """[H, N, num_extra]: the picks, once the layer's attention has been computed."""
        return jax.block_until_ready(_attend(self._under(self.spec, attention), inputs))[1]

    def head(self, pattern: BlockPattern, inputs: LayerInputs, index: Array | int) -> Head:
        """One head, as its selector is given it."""
        index = jnp.asarray(index)
        q, k, v = (jnp.where(inputs.mask_L[:, None], x[:, index], 0) for x in inputs[:3])
        key = head_keys(jax.random.key(self.spec.seed), inputs.layer, inputs.q_LxHxD.shape[1])[
            index
        ]
        return Head.of(
            *(q, k, v, inputs.mask_L, inputs.mask_L),
            pattern=pattern,
            bias=inputs.bias.head(index),
            layer=inputs.layer,
            index=index,
            key=key,
            mixer=self.mixer,
        )

    @staticmethod
    @functools.cache
    def _under(spec: ModelSpec, attention: AttentionConfig) -> ModelSpec:
        return dataclasses.replace(spec, attention=attention, precision="float32")

    @staticmethod
    def _log_probabilities(spec: ModelSpec, params: Params, batch: Batch) -> tuple[Array, Any]:
        model = spec.bind(params)
        memory, trace = model.encode(batch.source_BxS, batch.source_mask_BxS)
        logits, _ = model.decode(memory, batch.source_mask_BxS, batch.previous_BxT)
        return jax.nn.log_softmax(logits[0]), None if spec.encoder.pattern else trace.input_BxLxE

    def _layer_inputs(self, params: Params, x_1xLxE: Array, mask_L: Array, y: Array) -> LayerInputs:
        encoder = self.spec.bind(params).encoder
        attention = jax.tree.map(lambda x: x[y], encoder.layers).attention
        q, k, v = (x[0] for x in attention.qkv(x_1xLxE, x_1xLxE))
        q *= query_scale(self.mixer, attention.scale, q.shape[-1])
        bias = attention.bias(encoder.bias())
        return LayerInputs(q, k, v, mask_L, NoBias() if bias is None else bias, y)


@functools.partial(jax.jit, static_argnums=0)
def _attend(spec: ModelSpec, inputs: LayerInputs) -> tuple[Array, Array]:
    q, k, v, mask = (x[None] for x in inputs[:4])
    output, picks = attend(
        *(q, k, v),
        pattern=spec.encoder.pattern,
        selector=spec.encoder.selector,
        mixer=spec.attention.mixer,
        mask=mask,
        bias=inputs.bias,
        scale=1,
        key=jax.random.key(spec.seed),
        layer=inputs.layer,
        remainder=spec.attention.remainder,
        fused=spec.attention.fused,
    )
    return output, picks[0]


@jax.jit
def _mean_divergence(log_p_TxV: Array, log_q_TxV: Array, mask_T: Array) -> Array:
    return (jnp.exp(log_p_TxV) * (log_p_TxV - log_q_TxV)).sum(1).mean(where=mask_T)
