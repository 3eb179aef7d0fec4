"""Attention transfer: each converted layer learns to give the output that the original gave.

Every layer reads the original model's own input, so the layers learn apart, and no gradient passes
through the feed-forward layers, the cross-attention or the vocabulary.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bigbird_jax.config import TrainConfig, TransferConfig
from bigbird_jax.data.batches import Batch
from bigbird_jax.models.layers import Layer, Side, Trace
from bigbird_jax.models.transformer import ModelSpec, Params, Stack
from bigbird_jax.training.optimizer import make_optimizer


def converted_sides(spec: ModelSpec) -> list[str]:
    """Those of the encoder and the decoder whose self-attention is not the original's."""

    def is_converted(side: Side) -> bool:
        return (side.attention.mixer, side.attention.graph) != ("softmax", "dense")

    return [name for name in ("encoder", "decoder") if is_converted(getattr(spec, name))]


def learners(spec: ModelSpec, params: Params) -> Params:
    """The weights that transfer changes: converted self-attention, with its position bias."""
    parts = ("layers/attention/", "positions/")
    prefixes = tuple(f"{side}/{part}" for side in converted_sides(spec) for part in parts)
    return {name: x for name, x in params.items() if name.startswith(prefixes)}


def transfer_optimizer(config: TransferConfig) -> optax.GradientTransformation:
    """Adam, on a cosine schedule."""
    rate, warmup = config.learning_rate, config.steps // 10
    return make_optimizer(TrainConfig(steps=config.steps, learning_rate=rate, warmup_steps=warmup))


def transfer_step(
    spec: ModelSpec,
    config: TransferConfig,
    learning: Params,
    optimizer: Any,
    params: Params,
    original: Params,
    batch: Batch,
) -> tuple[Params, Any, Array]:
    """The learners and the optimiser's state after one step, and the loss before it."""
    teacher, masks = spec.original.bind(original), (batch.source_mask_BxS, batch.target_mask_BxT)
    memory, encoder = teacher.encode(batch.source_BxS, masks[0])
    _, decoder = teacher.decode(memory, masks[0], batch.previous_BxT)
    lessons = {"encoder": (encoder, masks[0]), "decoder": (decoder, masks[1])}

    def total_error(learning: Params) -> Array:
        student = spec.bind(params | learning)
        errors = [_error(getattr(student, side), *lessons[side]) for side in converted_sides(spec)]
        return jnp.stack(errors).sum()

    loss, grads = jax.value_and_grad(total_error)(learning)
    updates, optimizer = transfer_optimizer(config).update(grads, optimizer, learning)
    learned: Any = optax.apply_updates(learning, updates)
    return learned, optimizer, loss


def _error(stack: Stack, trace: Trace, mask_BxL: Array) -> Array:
    """The squared error as a share of the stream that it lands in, which the next norm rescales."""
    bias = stack.bias()

    def of_layer(inputs: tuple[Layer, Trace, Array]) -> Array:
        layer, wanted, index = inputs
        output_BxLxE, _ = layer.attention(wanted.input_BxLxE, mask_BxL, bias, index)
        error_BxL = ((output_BxLxE - wanted.output_BxLxE) ** 2).mean(2)
        return (error_BxL / ((wanted.sum_BxLxE**2).mean(2) + 1e-6)).mean(where=mask_BxL)

    return jax.lax.map(of_layer, (stack.layers, trace, jnp.arange(stack.depth))).mean()
