"""One run, from fitting to scores. The grid starts each as a process of its own."""

import contextlib
import dataclasses
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bigbird_jax.config import RunConfig
from bigbird_jax.config.fields import flatten
from bigbird_jax.config.loading import run_config
from bigbird_jax.data.corpus import sample
from bigbird_jax.data.sources import load_corpus
from bigbird_jax.errors import TrainingDiverged, UserError
from bigbird_jax.monitor import Monitor
from bigbird_jax.study import environment, evaluation
from bigbird_jax.study.run_folder import RunFolder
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


def execute(folder: RunFolder, config: RunConfig) -> None:
    """Fits, summarizes and scores, going on from what the folder holds. Writes result.json."""
    monitor = Monitor(folder.label, folder.workdir / "tensorboard" / folder.name)
    with contextlib.closing(monitor):
        settings = flatten(dataclasses.asdict(config))
        monitor.hparams({"arm": folder.arm, "seed": folder.seed, **settings})
        context = RunContext(config, folder.seed, folder.path, Clock(config.quick_compile), monitor)
        corpus = load_corpus(config.data.source)
        system = SYSTEMS[config.system](context)
        fitted = system.fit(corpus)
        scored = sample(
            corpus.splits[config.eval.split], config.eval.num_examples, config.eval.seed
        )
        predictions = evaluation.predict(system, scored, folder, context)
        result = {
            "arm": folder.arm,
            "seed": folder.seed,
            "status": "finished",
            "split": config.eval.split,
            **evaluation.aggregate(predictions),
            **fitted._asdict(),
            "compile_seconds": context.clock.compile_seconds or None,
            **environment.peak_memory(),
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


def main(workdir: str, arm: str, seed: str) -> None:
    """Runs what the folder's run.json asks for, and records a failure as the run's result."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    folder = RunFolder(Path(workdir), arm, int(seed))
    try:
        execute(folder, run_config((folder.read("run.json") or {})["config"]))
    except (UserError, TrainingDiverged, OSError) as error:
        folder.write_failure(str(error))
    except Exception as error:
        traceback.print_exc()
        folder.write_failure(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
