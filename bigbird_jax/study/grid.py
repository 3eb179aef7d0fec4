"""Running a study: each run in a process of its own, one after another."""

import collections
import dataclasses
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bigbird_jax.config import StudyConfig, fields
from bigbird_jax.config.systems import has_model
from bigbird_jax.models.pretrained.storage import at_revision
from bigbird_jax.runtime.devices import accelerator_left_free
from bigbird_jax.runtime.hosts import ALONE, Hosts
from bigbird_jax.study import processes
from bigbird_jax.study.environment import device_notes
from bigbird_jax.study.plan import chosen, plan
from bigbird_jax.study.results import write_results
from bigbird_jax.study.reuse import OnCodeChange, Run, settle
from bigbird_jax.study.run_folder import OUT_OF_MEMORY
from bigbird_jax.training.sharding import devices_used

MALLOC = processes.MALLOC


@accelerator_left_free()
def run_grid(
    study: StudyConfig,
    workdir: str | Path,
    on_code_change: OnCodeChange = "refuse",
    task: int | None = None,
) -> dict[str, Any]:
    """Finishes each run that is not finished, and returns the contents of results.json.

    With `task`, it makes only the run of that number, counting from 0, seed by seed.
    """
    workdir = Path(workdir).expanduser().resolve()
    runs, notes = plan(study, workdir, on_code_change)
    queue = collections.deque((run, False) for run in chosen(runs, task))
    environment = processes.probe_environment()
    announce(environment, runs, notes, workdir)
    folders = [run.folder for run in runs]
    # All are settled first, so that results.json never shows outdated scores beside new ones. A
    # task leaves the others' unfinished runs alone: their locks may not reach this host.
    _settle_free([x for x in runs if task is None or x.folder.is_finished()], on_code_change)
    write_results(workdir, study, environment, folders)

    durations: list[float] = []
    while queue:
        run, wait = queue.popleft()
        title = heading(runs, run)
        with run.folder.lock(wait) as lock:
            if lock is None:
                _say(f"{title}: another process has it. It is waited for after the other runs.")
                queue.append((run, True))
                continue
            settle(run, on_code_change)
            if run.folder.is_finished():
                _say(f"{title}: already finished")
                continue
            _say(title + _time_left(durations, [run, *(later for later, _ in queue)]))
            start = time.perf_counter()
            work(run, lock)
        if has_model(run.config) and run.folder.is_finished():
            durations.append(time.perf_counter() - start)
        write_results(workdir, study, environment, folders)
    return write_results(workdir, study, environment, folders)


def prepare_grid(study: StudyConfig, workdir: Path, on_code_change: OnCodeChange) -> None:
    """Fetches the models, fills the cache and sets up the runs' folders, but makes no run."""
    runs, notes = plan(study, workdir.expanduser().resolve(), on_code_change)
    _settle_free(runs, on_code_change)
    _say("\n".join([*notes, f"{workdir} is ready, and its runs need no network."]))


def _settle_free(runs: list[Run], on_code_change: OnCodeChange) -> None:
    for run in runs:
        with run.folder.lock(wait=False) as lock:
            if lock is not None:
                settle(run, on_code_change)


def announce(environment: dict[str, Any], runs: list[Run], notes: list[str], workdir: Path) -> None:
    """Says where the runs will be made."""
    count = environment["process_count"]
    models = [run.config for run in runs if has_model(run.config)]
    used = [count * devices_used(x, environment["device_count"] // count, count) for x in models]
    devices = device_notes(environment, min(used, default=None))
    _say("\n".join([*devices, *notes, f"Work folder: {workdir}"]))


def heading(runs: list[Run], run: Run) -> str:
    """A run's place and name."""
    return f"[{runs.index(run) + 1}/{len(runs)}] {run.folder.label}"


def work(run: Run, lock: int | None, hosts: Hosts = ALONE) -> int:
    """Makes the run in a worker, and returns its exit status. Only the leader has a lock."""
    folder, config = run.folder, run.config
    # The hub may have moved on since the plan, and the worker must read the files that it saw.
    if revision := run.inputs.get("model revision"):
        config = fields.replace(config, "model.init", at_revision(config.model.init, revision))
    order = {
        "folder": [str(folder.workdir), folder.arm, folder.seed],
        "config": dataclasses.asdict(config),
        "corpus": str(run.corpus),
        "hosts": dataclasses.asdict(hosts),
    }
    if lock is None:
        return processes.run_module("worker", order)
    (folder.path / "result.json").unlink(missing_ok=True)
    status = processes.run_module("worker", order, [lock])
    if status == processes.INTERRUPTED and hosts.count > 1:
        return status
    result = folder.result()
    if status == -signal.SIGKILL and result["status"] == "pending":
        folder.write_failure(
            f"It was killed, most likely for running out of memory. {OUT_OF_MEMORY}"
        )
    elif result["status"] == "pending" and status == -signal.SIGABRT and hosts.count > 1:
        folder.write_failure("JAX aborted it, most likely because another process was lost.")
    elif result["status"] == "pending":
        folder.write_failure(f"Its process ended with status {status}.")
    if not folder.is_finished():
        _say(f"{folder.label} failed: {folder.result()['error']}")
    return status


def _time_left(durations: list[float], runs: Iterable[Run]) -> str:
    count = sum(has_model(r.config) and not r.folder.is_finished() for r in runs)
    if not durations or not count:
        return ""
    left = tqdm.format_interval(count * sum(durations) / len(durations))
    return f" (about {left} left for the grid)"


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
