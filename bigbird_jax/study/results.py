"""results.json and results.csv, which are derived from the runs' folders."""

import csv
import dataclasses
import io
import json
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bigbird_jax import files
from bigbird_jax.config import StudyConfig
from bigbird_jax.study.run_folder import FORMAT_VERSION, RunFolder
from bigbird_jax.text import rouge

COLUMNS = (
    *("arm", "seed", "status", "split", "num_examples"),
    *rouge.NAMES,
    *("eval_loss", "perplexity", "steps", "parameters"),
    *("train_seconds", "compile_seconds", "seconds_per_summary"),
    *("peak_memory_bytes", "peak_device_memory_bytes", "error"),
)


def write_results(
    workdir: Path, study: StudyConfig, environment: dict[str, Any], folders: Sequence[RunFolder]
) -> dict[str, Any]:
    """Writes both files, and returns the JSON. Runs from earlier commands keep their rows."""
    runs = []
    for folder in dict.fromkeys([*folders, *_stored_runs(workdir)]):
        config = (folder.read("run.json") or {}).get("config")
        runs.append({**dict.fromkeys(COLUMNS), **folder.result(), "config": config})
    results = {
        "format_version": FORMAT_VERSION,
        "config": dataclasses.asdict(study),
        "environment": environment,
        "runs": runs,
    }
    files.write_json(workdir / "results.json", results)
    table = io.StringIO()
    writer = csv.DictWriter(table, COLUMNS, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(runs)
    files.write_text(workdir / "results.csv", table.getvalue())
    return json.loads(json.dumps(results))


def _stored_runs(workdir: Path) -> list[RunFolder]:
    paths = sorted(workdir.glob("*/seed_*/result.json"))
    seeds = {path.parent: path.parent.name.removeprefix("seed_") for path in paths}
    return [
        RunFolder(workdir, urllib.parse.unquote(path.parent.name), int(seed))
        for path, seed in seeds.items()
        if seed.isdigit()
    ]
