"""The training loop: steps, logs, validation and checkpoints."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bigbird_jax import interrupts
from bigbird_jax.config import TrainConfig
from bigbird_jax.data.batches import Batch
from bigbird_jax.errors import TrainingDiverged
from bigbird_jax.models.transformer import ModelSpec, Params
from bigbird_jax.monitor import Monitor
from bigbird_jax.timing import Clock
from bigbird_jax.training.checkpoints import Checkpoints
from bigbird_jax.training.step import TrainState, train_step


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Takes a state to `config.steps`."""

    spec: ModelSpec
    config: TrainConfig
    batch_at: Callable[[int], Batch]
    validation_loss: Callable[[Params], float]
    checkpoints: Checkpoints
    clock: Clock
    monitor: Monitor

    def train(self, state: TrainState) -> TrainState:
        """The final state. Ctrl-C or SIGTERM ends the step in hand, saves, and is then raised."""
        config, done = self.config, int(state.step)
        step = self.clock.compiled(
            functools.partial(train_step, self.spec, config), donate_argnums=0
        )
        self.monitor.rewind(done)
        bar = self.monitor.bar("train", "step", config.steps, done)
        with interrupts.deferred() as interrupted, bar:
            while done < config.steps:
                # The device runs ahead until the next step at which the host has something to do.
                periods = (config.log_every, config.eval_every, config.checkpoint_every)
                stop = min([config.steps, *((done // p + 1) * p for p in periods if p)])
                history, tokens = [], 0
                with self.clock.measure("train_seconds") as span:
                    for number in range(done, stop):
                        with self.clock.measure("data_seconds"):
                            batch = self.batch_at(number)
                        state, metrics = step(state, batch)
                        history.append(metrics)
                        tokens += int(batch.source_mask_BxS.sum() + batch.target_mask_BxT.sum())
                        if interrupted:
                            break
                    jax.block_until_ready(state)
                loss = self._log(done, jax.device_get(history), tokens / span.seconds)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update(len(history))
                done += len(history)
                if config.eval_every and self._is_due(done, config.eval_every) and not interrupted:
                    self.monitor.scalars(
                        done, {"validation/loss": self.validation_loss(state.params)}
                    )
                if interrupted or self._is_due(done, config.checkpoint_every):
                    self.checkpoints.save(state, self.clock.costs())
                    if interrupted:
                        break
        return state

    def _is_due(self, step: int, period: int) -> bool:
        return step == self.config.steps or (period > 0 and step % period == 0)

    def _log(self, done: int, history: list[dict[str, Any]], throughput: float) -> float:
        for step, metrics in enumerate(history, done + 1):
            for name in ("loss", "gradient_norm"):
                if not math.isfinite(metrics[name]):
                    raise TrainingDiverged(
                        f"The {name.replace('_', ' ')} is {metrics[name]} at step {step}. "
                        "Try a lower train.learning_rate or more train.warmup_steps."
                    )
        means = {f"train/{k}": float(np.mean([m[k] for m in history])) for k in history[0]}
        self.monitor.scalars(done + len(history), means | {"train/tokens_per_second": throughput})
        return means["train/loss"]
