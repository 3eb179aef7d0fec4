"""One run, from fitting to scores. The grid starts each as a process of its own."""

import contextlib
import dataclasses
import logging
import os
import platform
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bigbird_jax.config import RunConfig
from bigbird_jax.config.fields import flatten
from bigbird_jax.config.loading import run_config
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.errors import TrainingDiverged, UserError
from bigbird_jax.monitor import Monitor
from bigbird_jax.study import environment, evaluation
from bigbird_jax.study.run_folder import OUT_OF_MEMORY, RunFolder
from bigbird_jax.systems.base import RunContext, System
from bigbird_jax.systems.lead import Lead
from bigbird_jax.systems.transformer import TransformerSystem
from bigbird_jax.text import rouge
from bigbird_jax.timing import Clock

SYSTEMS: dict[str, Callable[[RunContext], System]] = {
    "transformer": TransformerSystem,
    "lead": Lead,
}
LOGGED = (*rouge.KINDS, "eval_loss", "train_seconds", "compile_seconds", "seconds_per_summary")
SAMPLES_SHOWN = 3


def execute(folder: RunFolder, config: RunConfig, corpus: Corpus) -> None:
    """Fits, summarizes and scores, going on from what the folder holds. Writes result.json."""
    monitor = Monitor(folder.label, folder.events)
    with contextlib.closing(monitor):
        settings = flatten(dataclasses.asdict(config))
        monitor.hparams({"arm": folder.arm, "seed": folder.seed, **settings})
        turns = folder.workdir / f".turns-{platform.node()}" if config.take_turns else None
        clock = Clock(config.quick_compile, turns)
        context = RunContext(config, folder.seed, folder.path, clock, monitor)
        system = SYSTEMS[config.system](context)
        fitted = system.fit(corpus)
        if fitted.changed:
            folder.set_aside()
        scored = list(corpus.scored(config.eval))
        predictions = evaluation.predict(system, scored, folder, context)
        # Before the trial of lengths, whose further programs are no cost of the run.
        costs = clock.costs()
        result = {
            "arm": folder.arm,
            "seed": folder.seed,
            "status": "finished",
            "split": config.eval.split,
            **evaluation.aggregate(predictions),
            "steps": fitted.steps,
            "parameters": fitted.parameters,
            "attention_path": fitted.attention_path,
            **{name: cost or None for name, cost in costs.items()},
            "length_trial": evaluation.length_trial(system, scored, config.eval.timing_papers),
            "environment": environment.describe(),
        }
        _show(monitor, result, predictions)
    folder.write("result.json", result)


def _show(monitor: Monitor, result: dict[str, Any], predictions: list[dict[str, Any]]) -> None:
    step = result["steps"] or 0
    monitor.scalars(step, {f"results/{k}": result[k] for k in LOGGED if result[k] is not None})
    for number, prediction in enumerate(predictions[:SAMPLES_SHOWN], 1):
        texts = {key: prediction[key] for key in ("id", "prediction", "reference")}
        monitor.texts(step, f"summaries/{number}", texts)


def _exit_with_parent() -> None:
    """Standard input is a pipe from the grid. If the grid is killed, no orphan trains on."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(workdir: str, arm: str, seed: str, corpus: str) -> None:
    """Runs what the folder's run.json asks for, and records a failure as the run's result."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # A failed save is reported once, and not again by each of orbax's tasks.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    folder = RunFolder(Path(workdir), arm, int(seed))
    try:
        config = run_config((folder.read("run.json") or {})["config"])
        execute(folder, config, Corpus(Path(corpus)))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        message = " ".join(str(error).split())
        if isinstance(error, MemoryError) or "out of memory" in message.lower():
            message = f"It ran out of memory ({message[:200]}). {OUT_OF_MEMORY}"
        elif not isinstance(error, UserError | TrainingDiverged | OSError):
            traceback.print_exc()
            message = f"{type(error).__name__}: {message}"
        try:
            folder.write_failure(message)
        except OSError:
            sys.exit(f"{folder.label} failed: {message}")


if __name__ == "__main__":
    main(*sys.argv[1:])
