"""Rebuilding a run's damaged files. What is replaced moves to earlier/, and nothing is deleted."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from bigbird_jax.config.systems import system_class
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.records import DamagedError
from bigbird_jax.study.run_folder import RunFolder, stored_runs
from bigbird_jax.systems.base import RunContext
from bigbird_jax.systems.card import ModelCard

SPARE = "run.copy.json"
REQUEST = {"config": dict, "shared": dict, "inputs": dict, "code": dict, "reused_code": bool}
# What each record must hold.
RECORDS: dict[str, dict[str, type]] = {
    "run.json": REQUEST,
    SPARE: REQUEST,
    "result.json": {"status": str},
    "hardware.json": {"kinds": list},
}


def mend_records(workdir: Path) -> None:
    """Clears away damaged records, and restores run.json from its copy. A run writes the rest."""
    for folder in stored_runs(workdir, "*.json"):
        damaged = [name for name in RECORDS if _is_damaged(folder, name)]
        folder.set_aside(damaged)
        if folder.read("run.json") is None:
            if (spare := folder.read(SPARE)) is None:
                continue
            folder.write("run.json", spare)
        for name in damaged:
            _warn(folder.path / name, "is damaged")


def mend_predictions(folder: RunFolder, ids: Sequence[str]) -> None:
    """Keeps the predictions up to the first that is damaged or lost. The run makes the rest."""
    path, pairs = folder.path / "predictions.jsonl", zip(folder.predictions(), ids, strict=False)
    sound = [line for line, _ in itertools.takewhile(lambda x: x[0]["id"] == x[1], pairs)]
    written = path.read_bytes().count(b"\n") if path.exists() else 0
    if len(sound) < max(written, folder.result().get("num_examples", 0)):
        _warn(path, f"is damaged or incomplete from line {len(sound) + 1}")
        folder.set_aside()
        folder.write_predictions(sound)


def mend_card(context: RunContext, folder: RunFolder, corpus: Path) -> None:
    """Makes model.json and tokenizer.json again, as the run first made them."""
    try:
        ModelCard.load(folder.path)
    except UserError:
        _warn(folder.path / "model.json", "or its tokenizer.json is damaged or lost")
        system = system_class(context.config)(context)
        system.prepare(Corpus(corpus))
        folder.set_aside(["model.json", "tokenizer.json"])
        system.card.save(folder.path)


def _is_damaged(folder: RunFolder, name: str) -> bool:
    try:
        record = folder.read(name)
    except DamagedError:
        return True
    needs = RECORDS[name].items()
    return record is not None and not all(isinstance(record.get(k), kind) for k, kind in needs)


def _warn(path: Path, problem: str) -> None:
    print(f"Warning: {path} {problem}. Its run makes it again.", file=sys.stderr)
