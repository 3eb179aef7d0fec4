"""Where runs lie in a work folder, and their small JSON files, which carry a format version."""

import json
import urllib.parse
from pathlib import Path
from typing import Any

from bigbird_jax.runtime import files
from bigbird_jax.runtime.errors import UserError

FORMAT_VERSION = 1


class DamagedError(UserError):
    """A record that cannot be read."""

    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} is damaged ({reason}). Run its grid again, which rebuilds it.")


def arm_path(workdir: Path, arm: str) -> Path:
    """The folder that holds an arm's runs, each as seed_N."""
    return workdir / urllib.parse.quote(arm, safe="@=:,+")


def run_paths(workdir: Path, holding: str = "run.json") -> list[Path]:
    """The folders of the runs that have been started. There are none if it is no work folder."""
    return sorted({path.parent for path in workdir.glob(f"*/seed_*/{holding}")})


def first_run_within(folder: Path) -> Path | None:
    """The first run's folder inside an arm's folder or a work folder, if there is one."""
    return min(
        (*(x.parent for x in folder.glob("seed_*/run.json")), *run_paths(folder)), default=None
    )


def namesake(workdir: Path, arm: str) -> Path | None:
    """The folder of the arm of this name, or else of the one that it varies with an @."""
    paths = (arm_path(workdir, name) for name in (arm, arm.split("@")[0]))
    return next((path for path in paths if any(path.glob("seed_*/run.json"))), None)


def saved_step(run: Path) -> int | None:
    """The step of a run's newest checkpoint, if it has one."""
    names = (path.name for path in run.glob("checkpoints/*"))
    return max((int(name) for name in names if name.isdigit()), default=None)


def text_version(record: dict[str, Any]) -> int:
    """The version of the text handling that wrote a run.json, a result.json or a prediction."""
    return int(record.get("text_version") or 1)


def write_record(path: Path, contents: dict[str, Any]) -> None:
    """Replaces a record such as run.json."""
    files.write_json(path, {"format_version": FORMAT_VERSION, **contents})


def read_record(path: Path) -> dict[str, Any] | None:
    """The contents of a run.json or result.json, or None if there is none."""
    try:
        contents = json.loads(path.read_bytes())
        newer = contents.pop("format_version") > FORMAT_VERSION
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(path, repr(error)) from error
    if newer:
        raise UserError(f"{path} was written by a newer bigbird-jax. Upgrade to open it.")
    return contents
