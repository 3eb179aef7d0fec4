"""Learning-rate schedules and optimisers."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from bigbird_jax.config import TrainConfig
from bigbird_jax.models.transformer import Params


def learning_rate(config: TrainConfig, steps_done: ArrayLike) -> Array:
    """The rate of the next step. It peaks at the last step of the warm-up, and is never 0."""
    step, warmup = jnp.asarray(steps_done) + 1.0, max(config.warmup_steps, 1)
    if config.schedule == "noam":
        decay = jnp.sqrt(warmup / step)
    else:
        decay = (1 + jnp.cos(jnp.pi * (step - warmup) / max(config.steps + 1 - warmup, 1))) / 2
    return config.learning_rate * jnp.where(step < warmup, step / warmup, decay)


def make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    """Clipping, then the update rule on its schedule."""

    def schedule(steps_done: ArrayLike) -> Array:
        return learning_rate(config, steps_done)

    def is_matrix(params: Params) -> dict[str, bool]:
        return {name: name.endswith(("kernel", "embedding", "output")) for name in params}

    rules = {
        "adam": optax.adam(schedule, b2=config.beta2),
        "adamw": optax.adamw(
            schedule, b2=config.beta2, weight_decay=config.weight_decay, mask=is_matrix
        ),
        # Optax would scale each step by the parameter's size, down to 1e-3 of the rate, which all
        # but freezes whatever starts at zero: AFT's gate, position tables and every bias.
        "adafactor": optax.adafactor(schedule, multiply_by_parameter_scale=False),
    }
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    return optax.chain(clip, rules[config.optimizer])
