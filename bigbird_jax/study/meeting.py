"""How the grids on several hosts agree before the first run, through a short process on each."""

import dataclasses
import json
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from bigbird_jax.config import StudyConfig
from bigbird_jax.config.fields import flatten
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.hosts import Hosts
from bigbird_jax.study import processes
from bigbird_jax.study.environment import describe
from bigbird_jax.study.fingerprint import fingerprint
from bigbird_jax.study.reuse import Run

# Hosts differ most in how long they take to download and tokenize, before they first meet.
FIRST_WAIT_IN_TIMEOUTS = 10
# Where a host keeps its files is its own affair.
OWN = ("data.cache_dir", "data.tfds_dir")


def facts(study: StudyConfig, runs: list[Run], task: int | None) -> dict[str, Any]:
    """All that the processes must agree on."""
    found = {k: x for k, x in flatten(study).items() if k not in OWN}
    for run in {run.folder.arm: run for run in runs}.values():
        found |= {f"the {name} of {run.folder.arm}": x for name, x in run.inputs.items()}
        found |= fingerprint(run.config)
    return found | {"--task": task}


def meet(hosts: Hosts, note: dict[str, Any], timeout: int) -> dict[str, Any]:
    """The leader's note and environment, once all have come. A note has `facts` or an `error`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "note.json")
        path.write_text(json.dumps(note))
        order = {"hosts": dataclasses.asdict(hosts), "note": str(path), "timeout": timeout}
        if processes.run_module("meeting", order):
            raise UserError(
                note.get("error")
                or f"The {hosts.count} processes did not meet at {hosts.coordinator}. Start each "
                f"within {FIRST_WAIT_IN_TIMEOUTS * timeout} s, with a --process-id of its own, and "
                "check that the port is free."
            )
        notes = json.loads(path.read_text())
    for rank, other in enumerate(notes):
        if "error" in other:
            raise UserError(note.get("error") or f"Process {rank}: {other['error']}")
        ours, theirs = (x["facts"] | x["environment"]["versions"] for x in (notes[0], other))
        names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        if names := [name for name in names if name != "python"]:
            raise UserError(
                f"Process {rank} differs from process 0 in {', '.join(names[:6])}. Give every "
                "process the same config, files, code and packages."
            )
    return notes[0]


def _swap_notes(order: dict[str, Any]) -> None:
    """Replaces the note in the order's file with every process's note and environment."""
    threading.Thread(target=processes.exit_with_parent, daemon=True).start()
    hosts, path = Hosts(**order["hosts"]), Path(order["note"])
    try:
        hosts.join(FIRST_WAIT_IN_TIMEOUTS * order["timeout"], order["timeout"])
        notes = hosts.gather(json.loads(path.read_text()) | {"environment": describe()})
    except UserError as error:
        notes = [{"error": str(error)}]
    hosts.leave()
    path.write_text(json.dumps(notes))


if __name__ == "__main__":
    _swap_notes(json.loads(sys.argv[1]))
