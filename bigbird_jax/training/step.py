"""The loss, and one step of training as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bigbird_jax.config import TrainConfig
from bigbird_jax.data.batches import Batch
from bigbird_jax.models.layers import Dropout
from bigbird_jax.models.transformer import ModelSpec, Params
from bigbird_jax.training import loss_scale
from bigbird_jax.training.optimizer import learning_rate, make_optimizer


class TrainState(NamedTuple):
    """All that changes in training. Data order and dropout follow from the step."""

    step: Array
    params: Params
    optimizer: Any


def initial_state(config: TrainConfig, params: Params, precision: str = "float32") -> TrainState:
    """The state before the first step."""
    optimizer: Any = make_optimizer(config).init(params)
    if precision == "float16":
        optimizer = loss_scale.start(optimizer)
    return TrainState(jnp.int32(0), params, optimizer)


def summed_loss(logits_BxTxV: Array, batch: Batch, smoothing: float = 0) -> Array:
    """The cross-entropy in nats, summed over the real target tokens."""
    wanted_BxT = jnp.take_along_axis(logits_BxTxV, batch.target_BxT[:, :, None], axis=2)[:, :, 0]
    if smoothing:
        wanted_BxT = (1 - smoothing) * wanted_BxT + smoothing * logits_BxTxV.mean(2)
    loss_BxT = jax.nn.logsumexp(logits_BxTxV, axis=2) - wanted_BxT
    return loss_BxT.sum(where=batch.target_mask_BxT)


def train_step(
    spec: ModelSpec, config: TrainConfig, state: TrainState, batch: Batch
) -> tuple[TrainState, dict[str, Array]]:
    """One update from batch_size * accumulate documents. Jit it with the state donated."""
    num_tokens = batch.target_mask_BxT.sum()
    dropout = Dropout(config.dropout, jax.random.key(spec.seed + 2)).fork(state.step)
    is_scaled = isinstance(state.optimizer, loss_scale.Scaled)
    scale = state.optimizer.scale if is_scaled else 1

    # Each part is divided by the whole batch's tokens, so the parts add up to its mean exactly.
    @jax.value_and_grad
    def share(params: Params, part: Batch, number: Array | int) -> Array:
        model, mask = spec.bind(params), part.source_mask_BxS
        memory, _ = model.encode(part.source_BxS, mask, dropout.fork(number), config.remat)
        logits, _ = model.decode(
            memory, mask, part.previous_BxT, dropout.fork(number), config.remat
        )
        return summed_loss(logits, part, config.label_smoothing) * (scale / num_tokens)

    if config.accumulate == 1:
        loss, grads = share(state.params, batch, 0)
    else:
        parts = jax.tree.map(lambda x: x.reshape(config.accumulate, -1, x.shape[1]), batch)
        (loss, grads), _ = jax.lax.scan(
            lambda total, x: (optax.tree.add(total, share(state.params, *x)), None),
            (jnp.zeros(()), optax.tree.zeros_like(state.params)),
            (parts, jnp.arange(config.accumulate)),
        )
    loss, grads = optax.tree.scale(1 / scale, (loss, grads))
    optimizer = state.optimizer.inner if is_scaled else state.optimizer
    updates, optimizer = make_optimizer(config).update(grads, optimizer, state.params)
    metrics = {
        "loss": loss,
        "gradient_norm": optax.tree.norm(grads),
        "learning_rate": learning_rate(config, state.step),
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
