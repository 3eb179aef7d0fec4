"""A copy of a work folder's finished runs with their numbers and none of their texts."""

import json
import math
from pathlib import Path
from typing import Any

from bigbird_jax.report.runs import KEPT_CURVES, KEPT_PAPERS, TEXTS, read_runs
from bigbird_jax.runtime import files
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.study.run_folder import RunFolder

DROPPED = (*TEXTS, "references")


def keep_metrics(workdir: Path, target: Path) -> list[str]:
    """Adds each finished run to the folder, which the report reads too. Returns their labels."""
    runs = [run for run in read_runs(workdir.expanduser()) if run.status == "finished"]
    folders = [RunFolder(target.expanduser(), run.arm, run.seed) for run in runs]
    for run, folder in zip(runs, folders, strict=True):
        if (folder.path / ".lock").exists() or (folder.path / "predictions.jsonl").exists():
            raise UserError(
                f"{target} is a work folder. Keep the metrics in a folder of their own."
            )
        if folder.read("result.json") not in (None, run.result):
            raise UserError(
                f"{folder.path} holds another run of that name. Delete it, or use another folder."
            )
    for run, folder in zip(runs, folders, strict=True):
        folder.path.mkdir(parents=True, exist_ok=True)
        papers = run.papers_with_repetition
        lines = (json.dumps({k: x[k] for k in x if k not in DROPPED}) + "\n" for x in papers)
        files.write_text(folder.path / KEPT_PAPERS, "".join(lines))
        curves = {
            name: {step: x for step, x in curve.items() if math.isfinite(x)}
            for name, curve in run.log.curves.items()
        }
        if any(curves.values()):
            folder.write(KEPT_CURVES, curves)
        if card := run.folder.read("model.json"):
            folder.write("model.json", {"architecture": card["architecture"]})
        folder.write("run.json", _portable(run.request))
        folder.write("result.json", run.result)
    return list(map(str, runs))


def _portable(value: Any) -> Any:
    """Without its owner's folders. The run's fingerprints say which files they held."""
    if isinstance(value, dict):
        return {key: _portable(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_portable, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
