"""The loss, and one step of training as a pure function."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec

from bigbird_jax.config import TrainConfig
from bigbird_jax.data.batches import Batch
from bigbird_jax.models.layers import NO_DROPOUT, Dropout, Layer
from bigbird_jax.models.spec import Params, Spec, cross_entropy
from bigbird_jax.models.transformer import ModelSpec
from bigbird_jax.training import loss_scale
from bigbird_jax.training.optimizer import learning_rate, make_optimizer
from bigbird_jax.training.sharding import AXIS, ONE_DEVICE, STACKED, Layout, map_named, share_of


class TrainState(NamedTuple):
    """All that changes in training. Data order and dropout follow from the step."""

    step: Array
    params: Params
    optimizer: Any


class DocumentDropout(Dropout):
    """Dropout with a key for each document, so that no mask depends on how a batch is divided."""

    def fork(self, number: Array | int) -> "DocumentDropout":
        keys_B = jax.vmap(lambda key: jax.random.fold_in(key, number))(self.key)
        return DocumentDropout(self.rate, keys_B)

    def __call__(self, x: Array) -> Array:
        return jax.vmap(lambda key, row: Dropout(self.rate, key)(row))(self.key, x)


def initial_state(config: TrainConfig, params: Params, precision: str = "float32") -> TrainState:
    """The state before the first step."""
    optimizer: Any = make_optimizer(config).init(params)
    if precision == "float16":
        optimizer = loss_scale.start(optimizer)
    return TrainState(jnp.int32(0), params, optimizer)


def summed_loss(logits_BxTxV: Array, batch: Batch, smoothing: float = 0) -> Array:
    """The cross-entropy in nats, summed over the real target tokens."""
    return cross_entropy(logits_BxTxV, batch.target_BxT, batch.target_mask_BxT, smoothing)


def train_step(
    spec: Spec,
    config: TrainConfig,
    state: TrainState,
    batch: Any,
    layout: Layout = ONE_DEVICE,
) -> tuple[TrainState, dict[str, Array]]:
    """One update from batch_size * accumulate documents. Jit it with the state donated.

    On several devices, rows with no target tokens fill the batch out to the layout's size.
    """
    num_tokens = jnp.maximum(batch.target_mask_BxT.sum(), 1)
    is_scaled = isinstance(state.optimizer, loss_scale.Scaled)
    scale = state.optimizer.scale if is_scaled else 1

    axes = map_named(layout.axis, state.params)
    gradient = functools.partial(_gradient, spec, config, layout, axes)
    if layout.mesh is not None:
        # Each device runs the one-device model, so attention never meets the mesh.
        weights, rows, same = layout.specs(state.params), PartitionSpec(AXIS), PartitionSpec()
        gradient = jax.shard_map(
            gradient,
            mesh=layout.mesh,
            in_specs=(weights, rows, rows, same, same),
            out_specs=(same, weights),
            check_vma=False,
        )
    # Each part is divided by the whole batch's tokens, so the parts add up to its mean exactly.
    places_B = jnp.arange(len(batch.target_mask_BxT))
    loss, grads = gradient(state.params, batch, places_B, state.step, scale / num_tokens)
    loss, grads = optax.tree.scale(1 / scale, (loss, grads))
    optimizer = state.optimizer.inner if is_scaled else state.optimizer
    updates, optimizer = make_optimizer(config).update(grads, optimizer, state.params)
    is_real_Bx1 = batch.target_mask_BxT.any(1, keepdims=True)
    # Only the encoder-decoder's targets are other tokens than its source's.
    summary_tokens = num_tokens if isinstance(spec, ModelSpec) else 0
    metrics = {
        "loss": loss,
        "gradient_norm": optax.tree.norm(grads),
        "learning_rate": learning_rate(config, state.step),
        "tokens": summary_tokens + batch.source_mask_BxS.sum(where=is_real_Bx1),
    }
    params: Any = optax.apply_updates(state.params, updates)
    if is_scaled:
        # Gradients that overflow with no scale left to give up are a divergence, and are reported.
        skipped = ~jnp.isfinite(metrics["gradient_norm"]) & (scale > 1)
        params, optimizer = loss_scale.settle(
            state.optimizer, optimizer, state.params, params, skipped
        )
        metrics["gradient_norm"] = jnp.where(skipped, 0, metrics["gradient_norm"])
        metrics |= {"loss_scale": scale, "skipped": skipped}
    return TrainState(state.step + 1, params, optimizer), metrics


def _gradient(
    spec: Spec,
    config: TrainConfig,
    layout: Layout,
    axes: dict[str, int | None],
    params: Params,
    batch: Any,
    places_B: Array,
    step: Array,
    factor: Array,
) -> tuple[Array, Params]:
    """What one device does with its documents and its shards, and the sum over devices."""
    key = jax.random.fold_in(jax.random.key(spec.seed + 2), step)
    # Without remat, the backward pass would keep every layer's gathered weights.
    remat = config.remat or layout.shard_state

    @jax.value_and_grad
    def one_pass(params: Params, part: Any, places_B: Array) -> Array:
        keys_B = jax.vmap(jax.random.fold_in, (None, 0))(key, places_B)
        dropout = DocumentDropout(config.dropout, keys_B) if config.dropout else NO_DROPOUT
        model = _gathering(spec, params, axes) if layout.shard_state else spec.bind(params)
        return model.loss(part, config.label_smoothing, dropout, remat) * factor

    if (passes := share_of(config, layout.size).passes) == 1:
        loss, grads = one_pass(params, batch, places_B)
    else:
        (loss, grads), _ = jax.lax.scan(
            lambda total, x: (optax.tree.add(total, one_pass(params, *x)), None),
            (jnp.zeros(()), optax.tree.zeros_like(params)),
            jax.tree.map(
                lambda x: x.reshape(passes, len(x) // passes, *x.shape[1:]), (batch, places_B)
            ),
        )
    if layout.mesh is None:
        return loss, grads
    # A shard's gradient is summed already: the transpose of a gather is a scattered sum.
    loss, unsplit = jax.lax.psum((loss, {k: x for k, x in grads.items() if axes[k] is None}), AXIS)
    return loss, grads | unsplit


def _gathering(spec: Spec, shards: Params, axes: dict[str, int | None]) -> Any:
    """The model on one device's shards. The encoder-decoder's layers each gather in their turn."""

    def whole(name: str, x: Array, is_one_layer: bool = False) -> Array:
        if (axis := axes[name]) is None:
            return x
        return jax.lax.all_gather(x, AXIS, axis=axis - is_one_layer, tiled=True)

    if not isinstance(spec, ModelSpec):
        return spec.bind({name: whole(name, x) for name, x in shards.items()})

    def gather(side: str, layer: Layer) -> Layer:
        start = side + STACKED
        return map_named(lambda k, x: whole(start + k.removesuffix("/value"), x, True), layer)

    model = spec.bind({k: x if STACKED in k else whole(k, x) for k, x in shards.items()})
    model.encoder.gather = functools.partial(gather, "encoder")
    model.decoder.gather = functools.partial(gather, "decoder")
    return model
