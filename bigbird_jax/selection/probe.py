"""A model under full attention, and what each of its encoder's layers reads."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention import BlockPattern, Head, WithParams, attend
from bigbird_jax.attention.api import query_scale
from bigbird_jax.attention.bias import Bias, NoBias
from bigbird_jax.attention.plugin import for_head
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
    mixer_params: Params


class Probe:
    """Runs one set of weights under any of the encoder's graphs."""

    def __init__(self, spec: ModelSpec, params: Params) -> None:
        dense = dataclasses.replace(spec.attention, graph="dense", graph_options={})
        self.spec, self.mixer = self._under(spec, dense), spec.encoder.mixer
        self.params = {name: params[name] for name in self.spec.shapes}
        self._own_graph, self._own_params = spec.attention.graph, params
        self._selector_params = functools.cache(self._find_selector_params)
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
        params = self.params | self._selector_params(attention)
        log_q_TxV, _ = self._forward(self._under(self.spec, attention), params, batch)
        return float(_mean_divergence(log_p_TxV, log_q_TxV, batch.target_mask_BxT[0]))

    def attend(self, attention: AttentionConfig, inputs: LayerInputs) -> Array:
        """[H, N, num_extra]: the picks, once the layer's attention has been computed."""
        spec, params = self._under(self.spec, attention), self._selector_params(attention)
        return jax.block_until_ready(_attend(spec, params, inputs))[1]

    def is_untrained(self, attention: AttentionConfig) -> bool:
        """Whether the selector has parameters that the model did not bring."""
        params = self._selector_params(attention)
        return any(x is not self._own_params.get(name) for name, x in params.items())

    def head(self, pattern: BlockPattern, inputs: LayerInputs, index: Array | int) -> Head:
        """One head, as its selector is given it."""
        index = jnp.asarray(index)
        q, k, v = (jnp.where(inputs.mask_L[:, None], x[:, index], 0) for x in inputs[:3])
        keys_H = head_keys(jax.random.key(self.spec.seed), inputs.layer, inputs.q_LxHxD.shape[1])
        return Head.of(
            *(q, k, v, inputs.mask_L, inputs.mask_L),
            pattern=pattern,
            bias=inputs.bias.head(index),
            layer=inputs.layer,
            index=index,
            key=keys_H[index],
            mixer=for_head(self.mixer, inputs.mixer_params, index),
        )

    def _find_selector_params(self, attention: AttentionConfig) -> Params:
        """The selector's parameters: the model's own if they fit it, or else fresh ones."""
        spec = self._under(self.spec, attention)
        shapes = {name: x.shape for name, x in spec.shapes.items() if name not in self.params}
        own = {name: x for name, x in self._own_params.items() if name in shapes}
        if attention.graph == self._own_graph and jax.tree.map(jnp.shape, own) == shapes:
            return own
        return jax.jit(lambda: {k: x for k, x in spec.init().items() if k in shapes})()

    @staticmethod
    @functools.cache
    def _under(spec: ModelSpec, attention: AttentionConfig) -> ModelSpec:
        attention = dataclasses.replace(attention, cross_graph="dense", cross_graph_options={})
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
        return LayerInputs(
            q, k, v, mask_L, NoBias() if bias is None else bias, y, attention.mixer()
        )


@functools.partial(jax.jit, static_argnums=0)
def _attend(spec: ModelSpec, selector_params: Params, inputs: LayerInputs) -> tuple[Array, Array]:
    own = {name.rpartition("/")[2]: x[inputs.layer] for name, x in selector_params.items()}
    q, k, v, mask = (x[None] for x in inputs[:4])
    output, picks = attend(
        q,
        k,
        v,
        pattern=spec.encoder.pattern,
        selector=WithParams(spec.encoder.selector, own),
        mixer=WithParams(spec.encoder.mixer, inputs.mixer_params),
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
