"""A grid whose every run spans several processes, each started by a grid of its own.

Process 0 leads. It locks, reads and writes the runs' folders, so the hosts need no shared file
system. The others keep a cache, and write their shards of a checkpoint if they can see its folder.
"""

import contextlib
import dataclasses
import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from bigbird_jax.config import StudyConfig
from bigbird_jax.config.fields import flatten
from bigbird_jax.runtime.devices import accelerator_left_free
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.hosts import Hosts
from bigbird_jax.runtime.interrupts import Interrupted
from bigbird_jax.study import processes
from bigbird_jax.study.fingerprint import fingerprint
from bigbird_jax.study.grid import announce, heading, work
from bigbird_jax.study.plan import chosen, plan
from bigbird_jax.study.results import write_results
from bigbird_jax.study.reuse import OnCodeChange, Run, settle

# Hosts differ most in how long they take to download and tokenize, before they first meet.
FIRST_WAIT_IN_TIMEOUTS = 10
# Where a host keeps its files is its own affair.
OWN = ("data.cache_dir", "data.tfds_dir")


@accelerator_left_free()
def run_grid_on_hosts(
    study: StudyConfig,
    workdir: str | Path,
    hosts: Hosts,
    on_code_change: OnCodeChange = "refuse",
    task: int | None = None,
) -> tuple[dict[str, Any] | None, bool]:
    """`run_grid`, for each process to call: the leader's results, and whether all finished."""
    workdir = Path(workdir).expanduser().resolve()
    with contextlib.ExitStack() as held:
        # A mistake on one host is told to all, or the others would wait for it.
        try:
            runs, notes = plan(study, workdir, on_code_change if hosts.leads else None)
            asked = chosen(runs, task)
            locks = _claim(runs, asked, on_code_change, held) if hosts.leads else {}
            note: dict[str, Any] = {"facts": _facts(study, runs, task), "numbers": list(locks)}
            note["complete"] = sum(r.folder.is_finished() for r in asked) + len(locks) == len(asked)
        except (UserError, OSError) as error:
            note = {"error": str(error)}
        leader = _meet(hosts, note, study.parallel.timeout_seconds)

        def results() -> dict[str, Any] | None:
            folders = [run.folder for run in runs]
            return (
                write_results(workdir, study, leader["environment"], folders)
                if hosts.leads
                else None
            )

        if hosts.leads:
            announce(leader["environment"], runs, notes, workdir)
        finished = leader["complete"]
        for number in leader["numbers"]:
            results()
            _say(f"{heading(runs, runs[number])}: process {hosts.rank} of {hosts.count}")
            status = work(runs[number], locks.get(number), hosts)
            if status == processes.INTERRUPTED:
                raise Interrupted(signal.SIGTERM)
            if status not in (0, processes.FAILED):
                _say("A process was lost, so the grid stops. The same command goes on from here.")
                return results(), False
            finished &= status == 0
        return results(), finished


def _claim(
    runs: list[Run], asked: list[Run], on_code_change: OnCodeChange, held: contextlib.ExitStack
) -> dict[int, int]:
    """The locks of the runs to make, by number. The others cannot wait for a run that is taken."""
    locks = {}
    for number, run in enumerate(runs):
        with contextlib.ExitStack() as stack:
            if run not in asked and not run.folder.is_finished():
                continue
            if (lock := stack.enter_context(run.folder.lock(wait=False))) is not None:
                settle(run, on_code_change)
            if run not in asked:
                continue
            if run.folder.is_finished():
                _say(f"{heading(runs, run)}: already finished")
            elif lock is None:
                _say(f"{heading(runs, run)}: another grid has it, and it is left to that one.")
            else:
                locks[number] = lock
                held.push(stack.pop_all())
    return locks


def _facts(study: StudyConfig, runs: list[Run], task: int | None) -> dict[str, Any]:
    """All that the processes must agree on."""
    facts = {k: x for k, x in flatten(dataclasses.asdict(study)).items() if k not in OWN}
    for run in {run.folder.arm: run for run in runs}.values():
        facts |= {f"the {name} of {run.folder.arm}": x for name, x in run.inputs.items()}
        facts |= fingerprint(run.config)
    return facts | {"--task": task}


def _meet(hosts: Hosts, note: dict[str, Any], timeout: int) -> dict[str, Any]:
    """The leader's note, once all have come and agree."""
    wait = FIRST_WAIT_IN_TIMEOUTS * timeout
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "note.json")
        path.write_text(json.dumps(note))
        order = {"hosts": dataclasses.asdict(hosts), "note": str(path)}
        if processes.run_module(
            "meeting", order | {"wait_seconds": wait, "timeout_seconds": timeout}
        ):
            raise UserError(
                note.get("error")
                or f"The {hosts.count} processes did not meet at {hosts.coordinator}. Start each "
                f"within {wait} s, with a --process-id of its own, and check that the port is free."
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


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
