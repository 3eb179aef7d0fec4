"""The training loop: steps, logs, validation and checkpoints."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import numpy as np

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

    def train(self, state: TrainState, seconds: float) -> tuple[TrainState, float]:
        """The final state, and `seconds` plus the time of the steps alone."""
        config, done = self.config, int(state.step)
        step = functools.partial(train_step, self.spec, config)
        step_function = self.clock.compiled(step, donate_argnums=0)
        self.monitor.rewind(done)
        with self.monitor.bar("train", "step", config.steps, done) as bar:
            while done < config.steps:
                # The device runs ahead until the next step at which the host has something to do.
                periods = (config.log_every, config.eval_every, config.checkpoint_every)
                stop = min(config.steps, *((done // p + 1) * p for p in periods if p))
                history, tokens = [], 0
                with self.clock.measure() as span:
                    for number in range(done, stop):
                        batch = self.batch_at(number)
                        state, metrics = step_function(state, batch)
                        history.append(metrics)
                        tokens += int(batch.source_mask_BxS.sum() + batch.target_mask_BxT.sum())
                    jax.block_until_ready(state)
                seconds += span.seconds
                loss = self._log(done, jax.device_get(history), tokens / span.seconds)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update(stop - done)
                done = stop
                if config.eval_every and self._is_due(done, config.eval_every):
                    self.monitor.scalars(
                        done, {"validation/loss": self.validation_loss(state.params)}
                    )
                if self._is_due(done, config.checkpoint_every):
                    self.save(state, seconds)
        return state, seconds

    def save(self, state: TrainState, seconds: float) -> None:
        """A checkpoint, with the times that a resumed run goes on from."""
        times = {"train_seconds": seconds, "compile_seconds": self.clock.compile_seconds}
        self.checkpoints.save(state, times)

    def _is_due(self, step: int, period: int) -> bool:
        return step == self.config.steps or (period > 0 and step % period == 0)

    def _log(self, done: int, history: list[dict[str, np.ndarray]], throughput: float) -> float:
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
