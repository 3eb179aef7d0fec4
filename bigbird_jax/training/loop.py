"""The training loop: steps, logs, validation and checkpoints."""

import contextlib
import dataclasses
import functools
import math
import signal
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bigbird_jax.config import TrainConfig
from bigbird_jax.models.spec import Params, Spec
from bigbird_jax.runtime import interrupts
from bigbird_jax.runtime.errors import TrainingDiverged
from bigbird_jax.runtime.monitor import Monitor
from bigbird_jax.runtime.timing import Clock
from bigbird_jax.training.checkpoints import Checkpoints
from bigbird_jax.training.sharding import ONE_DEVICE, Layout
from bigbird_jax.training.step import TrainState, train_step


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Takes a state to `config.steps`."""

    spec: Spec
    config: TrainConfig
    batch_at: Callable[[int], Any]
    validate: Callable[[Params], dict[str, float]]
    """The figures to log for these weights, by their names in TensorBoard."""
    checkpoints: Checkpoints
    clock: Clock
    monitor: Monitor
    layout: Layout = ONE_DEVICE
    """The state lies as it says, and `batch_at` gives its `own_rows`."""

    def train(self, state: TrainState) -> TrainState:
        """The final state. Ctrl-C or SIGTERM ends the step in hand, saves, and is then raised."""
        config, layout, done = self.config, self.layout, int(state.step)
        step = self.clock.compiled(
            functools.partial(train_step, self.spec, config, layout=layout),
            donate_argnums=0,
            out_shardings=(layout.shardings(state), None),
        )
        # The first step compiles, so a trace starts after it if it can.
        first = min(done + 1, config.steps - 1)
        traced = range(first, first + config.profile_steps)
        self.monitor.rewind(done)
        bar = self.monitor.bar("train", "step", config.steps, done)
        with interrupts.deferred() as signals, bar, contextlib.ExitStack() as trace:
            while done < config.steps:
                if traced and done == traced.start:
                    trace.enter_context(self.monitor.trace())
                history = []
                with self.clock.measure("train_seconds") as span:
                    for number in range(done, self._next_pause(done, traced)):
                        with self.clock.measure("data_seconds"):
                            batch = layout.place_batch(self.batch_at(number))
                        with jax.profiler.StepTraceAnnotation("train", step_num=number + 1):
                            state, metrics = step(state, batch)
                        history.append(metrics)
                        if self._is_stopping(signals, state):
                            break
                    jax.block_until_ready(state)
                loss = self._log(done, jax.device_get(history), span.seconds)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update(len(history))
                done += len(history)
                if done == traced.stop:
                    trace.close()
                validates = config.eval_every and self._is_due(done, config.eval_every)
                if validates and not self._is_stopping(signals, state):
                    self.monitor.scalars(done, self.validate(state.params))
                stopping = self._is_stopping(signals, state)
                if stopping or self._is_due(done, config.checkpoint_every):
                    self.save(state)
                if stopping:
                    break
        return state

    def save(self, state: TrainState) -> None:
        """Writes a checkpoint. Every process takes part."""
        self.checkpoints.save(state, self.clock.costs())

    def _next_pause(self, done: int, traced: range) -> int:
        """The device runs ahead until the next step at which the host has something to do."""
        config = self.config
        periods = (config.log_every, config.eval_every, config.checkpoint_every)
        edges = [edge for edge in (traced.start, traced.stop) if traced and edge > done]
        return min([config.steps, *edges, *((done // p + 1) * p for p in periods if p)])

    def _is_stopping(self, signals: list[int], state: TrainState) -> bool:
        """A signal to one process stops them all, at the same step."""
        if self.layout.hosts.count > 1:
            # Two programs that both communicate must not overlap.
            jax.block_until_ready(state)
        stopping = self.layout.hosts.any(bool(signals))
        if stopping and not signals:
            signals.append(signal.SIGTERM)
        return stopping

    def _is_due(self, step: int, period: int) -> bool:
        return step == self.config.steps or (period > 0 and step % period == 0)

    def _log(self, done: int, history: list[dict[str, Any]], seconds: float) -> float:
        for step, metrics in enumerate(history, done + 1):
            for name in sorted(metrics, key=lambda name: (name != "loss", name == "gradient_norm")):
                if not math.isfinite(metrics[name]):
                    raise TrainingDiverged(
                        f"The {name.replace('_', ' ')} is {metrics[name]} at step {step}. "
                        "Try a lower train.learning_rate or more train.warmup_steps."
                    )
        throughput = sum(int(metrics.pop("tokens")) for metrics in history) / seconds
        means = {f"train/{k}": float(np.mean([m[k] for m in history])) for k in history[0]}
        self.monitor.scalars(done + len(history), means | {"train/tokens_per_second": throughput})
        return means["train/loss"]
