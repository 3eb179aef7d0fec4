"""What a run may take over from the work that its folder already holds."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from bigbird_jax.config import RunConfig
from bigbird_jax.config.fields import flatten
from bigbird_jax.config.loading import run_config
from bigbird_jax.errors import UserError
from bigbird_jax.study.fingerprint import fingerprint
from bigbird_jax.study.run_folder import RunFolder, stored_runs

# These change when a run reports and saves, or where files lie, and never what it computes.
HARMLESS = (
    *("train.log_every", "train.checkpoint_every", "train.eval_every", "train.eval_examples"),
    *("data.cache_dir", "data.tfds_dir"),
)
# These change the scores, and leave the weights as they are.
SCORING = ("decode.", "eval.", "lead_sentences", "scored documents")

OnCodeChange = Literal["refuse", "reuse", "rerun"]


@dataclasses.dataclass(frozen=True)
class Run:
    """One arm with one seed."""

    folder: RunFolder
    config: RunConfig
    shared: RunConfig
    """The study's settings, before the arm's own."""
    inputs: dict[str, Any]
    """What else its numbers depend on, such as fingerprints of the documents."""
    corpus: Path


def check(runs: Sequence[Run], on_code_change: OnCodeChange) -> None:
    """Refuses, naming the differences, to mix these runs with work from other settings or code."""
    _check_own_folders(runs, on_code_change)
    ours = {run.folder for run in runs}
    for other in stored_runs(runs[0].folder.workdir):
        if other not in ours and (stored := _stored(other)):
            _scores_change(other, stored["shared"], {}, runs[0].shared, {})


def _check_own_folders(runs: Sequence[Run], on_code_change: OnCodeChange) -> None:
    edits: dict[str, None] = {}
    for run in runs:
        if stored := _stored(run.folder):
            _scores_change(run.folder, stored["config"], stored["inputs"], run.config, run.inputs)
            edits |= dict.fromkeys(_edits(stored, fingerprint(run.config)))
    if edits and on_code_change == "refuse":
        raise UserError(
            f"The code has changed since the runs in {runs[0].folder.workdir} were made: "
            f"{', '.join(list(edits)[:6])}{', ...' * (len(edits) > 6)}. Pass --reuse to keep their "
            "work, marked as from other code, or --rerun to set it aside and make those runs again."
        )


def settle(run: Run, on_code_change: OnCodeChange) -> None:
    """Makes the folder this run's, setting aside what no longer holds. The caller has its lock."""
    _check_own_folders([run], on_code_change)
    folder, code = run.folder, fingerprint(run.config)
    stored, provenance = _stored(folder), {"code": code, "reused_code": False}
    if stored and _edits(stored, code) and on_code_change == "rerun":
        folder.set_aside(training_too=True)
    elif stored:
        provenance["reused_code"] = stored["reused_code"] or bool(_edits(stored, code))
        if _scores_change(folder, stored["config"], stored["inputs"], run.config, run.inputs):
            folder.set_aside()
    if not folder.has_work():
        # What a failed start left behind may stem from other settings.
        (folder.path / "tokenizer.json").unlink(missing_ok=True)
        shutil.rmtree(folder.events, ignore_errors=True)
    request = {"arm": folder.arm, "seed": folder.seed, "inputs": run.inputs, **provenance}
    settings = {"config": dataclasses.asdict(run.config), "shared": dataclasses.asdict(run.shared)}
    folder.write("run.json", request | settings)


def is_from_other_code(stored: dict[str, Any]) -> bool:
    """Whether any of the work behind this run.json was done by code other than today's."""
    return bool(stored["reused_code"] or _edits(stored, fingerprint(run_config(stored["config"]))))


def _stored(folder: RunFolder) -> dict[str, Any] | None:
    if not folder.has_work():
        return None
    if (stored := folder.read("run.json")) is None:
        raise UserError(f"{folder.path} holds work, but no run.json to say of what. Move it away.")
    return stored


def _edits(stored: dict[str, Any], code: dict[str, str]) -> list[str]:
    return sorted({name for name, _ in stored["code"].items() ^ code.items()})


def _scores_change(
    folder: RunFolder,
    old_config: dict[str, Any],
    old_inputs: dict[str, Any],
    config: RunConfig,
    inputs: dict[str, Any],
) -> bool:
    """Whether the stored scores are outdated. Raises `UserError` if the stored training is."""
    old = flatten(dataclasses.asdict(run_config(old_config))) | old_inputs
    new = flatten(dataclasses.asdict(config)) | inputs
    changed = [name for name in new if old.get(name) != new[name] and name not in HARMLESS]
    # Noam's rate at a step does not depend on how many steps follow. The cosine's does.
    goes_on = config.train.schedule == "noam" and new["train.steps"] > old["train.steps"]
    if all(name.startswith(SCORING) or (name == "train.steps" and goes_on) for name in changed):
        return bool(changed)
    lines = [f"  {name}: was {old.get(name)!r}, is now {new[name]!r}" for name in changed]
    advice = "Choose another --workdir, go back to those settings, or delete the run."
    raise UserError("\n".join([f"{folder.path} holds a run with other settings:", *lines, advice]))
