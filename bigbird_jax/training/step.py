"""The loss, and one step of training as a pure function."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec

from bigbird_jax.config import TrainConfig
from bigbird_jax.models.layers import NO_DROPOUT, Dropout
from bigbird_jax.models.spec import Params, Spec
from bigbird_jax.training import loss_scale
from bigbird_jax.training.optimizer import learning_rate, make_optimizer
from bigbird_jax.training.sharding import AXIS, ONE_DEVICE, Layout, map_named, share_of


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
    losses, grads = gradient(state.params, batch, places_B, state.step, scale / num_tokens)
    losses, grads = optax.tree.scale(1 / scale, (losses, grads))
    optimizer = state.optimizer.inner if is_scaled else state.optimizer
    updates, optimizer = make_optimizer(config).update(grads, optimizer, state.params)
    metrics = {
        **losses,
        "gradient_norm": optax.tree.norm(grads),
        "learning_rate": learning_rate(config, state.step),
        "tokens": spec.token_count(batch),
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
) -> tuple[dict[str, Array], Params]:
    """The losses by name and their sum's gradient: one device's part, added to the others'."""
    key = jax.random.fold_in(jax.random.key(spec.seed + 2), step)
    # Without remat, the backward pass would keep every layer's gathered weights.
    remat = config.remat or layout.shard_state

    def whole(name: str, x: Array, is_one_layer: bool) -> Array:
        if (axis := axes[name]) is None:
            return x
        return jax.lax.all_gather(x, AXIS, axis=axis - is_one_layer, tiled=True)

    @functools.partial(jax.grad, has_aux=True)
    def one_pass(params: Params, part: Any, places_B: Array) -> tuple[Array, dict[str, Array]]:
        keys_B = jax.vmap(jax.random.fold_in, (None, 0))(key, places_B)
        dropout = DocumentDropout(config.dropout, keys_B) if config.dropout else NO_DROPOUT
        model = spec.bind_shards(params, whole) if layout.shard_state else spec.bind(params)
        losses = spec.losses(model, part, config.label_smoothing, dropout, remat)
        losses = {name: loss * factor for name, loss in losses.items()}
        return functools.reduce(jnp.add, losses.values()), losses

    def add_pass(total: Params, inputs: tuple[Any, Array]) -> tuple[Params, dict[str, Array]]:
        grads, losses = one_pass(params, *inputs)
        return optax.tree.add(total, grads), losses

    if (passes := share_of(config, layout.size).passes) == 1:
        grads, losses = one_pass(params, batch, places_B)
    else:
        parts = jax.tree.map(
            lambda x: x.reshape(passes, len(x) // passes, *x.shape[1:]), (batch, places_B)
        )
        grads, of_passes = jax.lax.scan(add_pass, optax.tree.zeros_like(params), parts)
        losses = jax.tree.map(jnp.sum, of_passes)
    if layout.mesh is None:
        return losses, grads
    # A shard's gradient is summed already: the transpose of a gather is a scattered sum.
    unsplit = {name: x for name, x in grads.items() if axes[name] is None}
    losses, unsplit = jax.lax.psum((losses, unsplit), AXIS)
    return losses, grads | unsplit
