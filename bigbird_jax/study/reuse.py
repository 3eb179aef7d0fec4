"""What a run may take over from the work that its folder already holds."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from bigbird_jax.config import RunConfig, fields, plugins
from bigbird_jax.config.fields import flatten
from bigbird_jax.config.loading import run_config
from bigbird_jax.config.systems import Traits, has_model, stored_traits, traits
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.plugins import folder_of
from bigbird_jax.study.fingerprint import fingerprint
from bigbird_jax.study.run_folder import RunFolder, stored_runs
from bigbird_jax.text import TEXT_VERSION

# Where a fingerprint is unchanged, it does not matter how these settings name the same thing.
STANDS_FOR = {
    "training documents": ("data.source", "data.summary_list", "data.encoding"),
    "pretrained files": ("model.init", "model revision"),
    "starting weights": ("model.init", "started from"),
}

CORPUS_FINGERPRINTS = ("training documents", "titles")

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
    scored_in_training: int = 0
    """How many of the scored documents are also in the training split."""


def check(runs: Sequence[Run], on_code_change: OnCodeChange) -> None:
    """Refuses, naming the differences, to mix these runs with work from other settings or code."""
    workdir, shared = runs[0].folder.workdir, runs[0].shared
    # A run that another grid is working on binds too, though it may have saved nothing yet.
    stored = {
        f: _stored(f, f.is_busy()) for f in [*(run.folder for run in runs), *stored_runs(workdir)]
    }
    _check_own_folders([(run, stored.pop(run.folder)) for run in runs], on_code_change)
    inputs = {
        k: v for run in runs for k, v in _shared_inputs(run.config, shared, run.inputs).items()
    }
    for folder, other in stored.items():
        if other is not None:
            config, old = run_config(other["config"]), run_config(other["shared"])
            old_inputs = _shared_inputs(config, old, _as_read_today(other, shared, inputs))
            _scores_change(folder, stored_traits(other), (old, old_inputs), (shared, inputs))


def _shared_inputs(config: RunConfig, shared: RunConfig, inputs: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's fingerprints that stem from the study's settings, and not from its arm's."""
    own, common = (flatten(x) for x in (config, shared))
    return {
        key: inputs[key]
        for key, names in STANDS_FOR.items()
        if key in inputs
        and key != "starting weights"
        and all(own.get(name) == common.get(name) for name in names)
    }


def text_version(record: dict[str, Any]) -> int:
    """The version of the text handling that wrote a run.json, a result.json or a prediction."""
    return int(record.get("text_version") or 1)


def reread_notes(run: Run) -> list[str]:
    """A warning if the run's folder holds work on the documents as they were read earlier."""
    stored = _stored(run.folder)
    if stored is None or not _reread(stored, run.config, run.inputs):
        return []
    return [
        f"Warning: the training documents in {run.config.data.source} differ from those that the "
        "stored runs read. The newer text handling can cause that, but so can an edit to the "
        "files. The weights are kept, and the report marks them. Pass --rerun to train again."
    ]


def _reread(stored: dict[str, Any], config: RunConfig, inputs: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's stored fingerprints that may differ only through newer text handling.

    There are none for a run of today's version, or if the settings ask for other documents.
    """
    old, new = run_config(stored["config"]), config.data
    is_same_request = (
        (old.data.source, old.data.encoding) == (new.source, new.encoding)
        # Unset, a list in the summary's field is read as sentences.
        and (old.data.summary_list or "sentences") == (new.summary_list or "sentences")
    )
    if text_version(stored) >= TEXT_VERSION or not is_same_request:
        return {}
    return {
        name: digest
        for name, digest in stored["inputs"].items()
        if name in CORPUS_FINGERPRINTS and inputs.get(name, digest) != digest
    }


def _as_read_today(
    stored: dict[str, Any], config: RunConfig, inputs: dict[str, Any]
) -> dict[str, Any]:
    """The stored fingerprints, with today's in place of those that `_reread` allows to differ."""
    return stored["inputs"] | {name: inputs[name] for name in _reread(stored, config, inputs)}


def _would_mix_versions(folder: RunFolder) -> bool:
    """Whether going on would average summaries scored under two versions of the text handling."""
    so_far = [] if folder.is_finished() else folder.recover_predictions()
    return any(text_version(line) != TEXT_VERSION for line in so_far)


def _is_outdated(run: Run, stored: dict[str, Any]) -> bool:
    # A run from before the trial of lengths is not summarized again for the sake of one.
    own = flatten(run.config)
    trial = {name: x for name, x in own.items() if name.startswith("eval.timing_")}
    inputs = _as_read_today(stored, run.config, run.inputs)
    old = run_config(trial | flatten(stored["config"])), inputs
    return _scores_change(run.folder, traits(run.config), old, (run.config, run.inputs))


def _check_own_folders(
    pairs: Sequence[tuple[Run, dict[str, Any] | None]], on_code_change: OnCodeChange
) -> None:
    edits: dict[str, None] = {}
    for run, stored in pairs:
        if stored is not None:
            _is_outdated(run, stored)
            edits |= dict.fromkeys(_edits(stored, fingerprint(run.config)))
    if edits and on_code_change == "refuse":
        raise UserError(
            f"The code has changed since the runs in {pairs[0][0].folder.workdir} were made: "
            f"{', '.join(list(edits)[:6])}{', ...' * (len(edits) > 6)}. Pass --reuse to keep their "
            "work, marked as from other code, or --rerun to set it aside and make those runs again."
        )


def settle(run: Run, on_code_change: OnCodeChange) -> None:
    """Makes the folder this run's, setting aside what no longer holds. The caller has its lock."""
    folder, code = run.folder, fingerprint(run.config)
    stored, provenance = _stored(folder), {"code": code, "reused_code": False}
    _check_own_folders([(run, stored)], on_code_change)
    is_edited = bool(stored and _edits(stored, code))
    has_other_documents = bool(stored and "earlier_inputs" in stored)
    if (is_edited or has_other_documents) and on_code_change == "rerun":
        folder.set_aside(training_too=True)
    elif stored:
        provenance["reused_code"] = stored["reused_code"] or is_edited
        earlier = _reread(stored, run.config, run.inputs) | stored.get("earlier_inputs", {})
        if earlier and has_model(run.config):
            provenance["earlier_inputs"] = earlier
        if _is_outdated(run, stored) or _would_mix_versions(folder):
            folder.set_aside()
    if not folder.has_work():
        # What a failed start left behind may stem from other settings.
        (folder.path / "model.json").unlink(missing_ok=True)
        shutil.rmtree(folder.events, ignore_errors=True)
    request = {"arm": folder.arm, "seed": folder.seed, "inputs": run.inputs, **provenance}
    request |= {"text_version": TEXT_VERSION, "scored_in_training": run.scored_in_training}
    folders = list(dict.fromkeys(map(folder_of, plugins.users_own(run.config))))
    request |= {"traits": traits(run.config)._asdict(), "plug_in_folders": folders}
    settings = {"config": dataclasses.asdict(run.config), "shared": dataclasses.asdict(run.shared)}
    folder.write("run.json", request | settings)


def is_from_other_code(stored: dict[str, Any]) -> bool:
    """Whether any of the work behind this run.json was done by code other than today's."""
    return bool(stored["reused_code"] or _edits(stored, fingerprint(run_config(stored["config"]))))


def _stored(folder: RunFolder, is_busy: bool = False) -> dict[str, Any] | None:
    if not is_busy and not folder.has_work():
        return None
    if (stored := folder.read("run.json")) is None:
        raise UserError(f"{folder.path} holds work, but no run.json to say of what. Move it away.")
    return stored


def _edits(stored: dict[str, Any], code: dict[str, str]) -> list[str]:
    return sorted({name for name, _ in stored["code"].items() ^ code.items()})


def _changes(name: str) -> fields.Changes:
    """What a run must do again when this setting or fingerprint changes."""
    if meaning := fields.look_up(RunConfig, name):
        return meaning.changes
    return "decoding" if name == "scored documents" else "training"


def _scores_change(
    folder: RunFolder, system: Traits, *versions: tuple[RunConfig, dict[str, Any]]
) -> bool:
    """Whether the stored scores are outdated. Raises `UserError` if the stored training is."""
    old, new = (flatten(config) | inputs for config, inputs in versions)
    same = [
        x
        for key, names in STANDS_FOR.items()
        if key in new and old.get(key) == new[key]
        for x in names
    ]
    changed = [name for name in new if old.get(name, new[name]) != new[name]]
    changed += [name for name in old.keys() ^ new.keys() if plugins.is_option(name)]
    changed = [x for x in changed if _changes(x) != "nothing" and x not in (*same, *system.unread)]
    # Noam's rate at a step does not depend on how many steps follow. The cosine's does.
    goes_on = new["train.schedule"] == "noam" and new["train.steps"] >= (folder.saved_step() or 0)
    if all(_changes(x) != "training" or (x == "train.steps" and goes_on) for x in changed):
        return bool(changed)
    lines = [f"  {name}: was {old.get(name)!r}, is now {new.get(name)!r}" for name in changed]
    advice = (
        "Choose another --workdir, go back to those settings, or delete the run. To change only an "
        "arm that has not run or has failed, use --config.overrides.ARM.FIELD=VALUE."
    )
    raise UserError("\n".join([f"{folder.path} holds a run with other settings:", *lines, advice]))
