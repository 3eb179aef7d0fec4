"""The small JSON files of a run's folder, each of which carries the version of its format."""

import json
from pathlib import Path
from typing import Any

from bigbird_jax.runtime import files
from bigbird_jax.runtime.errors import UserError

FORMAT_VERSION = 1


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
        raise UserError(f"{path} is damaged ({error!r}). Delete it to go on.") from error
    if newer:
        raise UserError(f"{path} was written by a newer bigbird-jax. Upgrade to open it.")
    return contents
