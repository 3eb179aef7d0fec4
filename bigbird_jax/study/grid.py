"""Running a study: each run in a process of its own, one after another."""

import collections
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bigbird_jax import interrupts
from bigbird_jax.config import StudyConfig
from bigbird_jax.errors import UserError
from bigbird_jax.study.environment import device_notes
from bigbird_jax.study.plan import plan
from bigbird_jax.study.results import write_results
from bigbird_jax.study.reuse import OnCodeChange, Run, settle
from bigbird_jax.study.run_folder import OUT_OF_MEMORY

# Fresh pages are dear, so glibc keeps what a step frees for the next one.
MALLOC = {"MALLOC_TRIM_THRESHOLD_": "8000000000", "MALLOC_MMAP_THRESHOLD_": "4000000000"}


def run_grid(
    study: StudyConfig, workdir: str | Path, on_code_change: OnCodeChange = "refuse"
) -> dict[str, Any]:
    """Finishes each run that is not finished, and returns the contents of results.json."""
    workdir = Path(workdir).expanduser().resolve()
    runs, notes = plan(study, workdir, on_code_change)
    environment = _probe_environment()
    _say("\n".join([*device_notes(environment), *notes, f"Work folder: {workdir}"]))
    folders = [run.folder for run in runs]
    # All are settled first, so that results.json never shows outdated scores beside new ones.
    for run in runs:
        with run.folder.lock(wait=False) as lock:
            if lock is not None:
                settle(run, on_code_change)
    write_results(workdir, study, environment, folders)

    durations: list[float] = []
    queue = collections.deque((run, False) for run in runs)
    while queue:
        run, wait = queue.popleft()
        heading = f"[{runs.index(run) + 1}/{len(runs)}] {run.folder.label}"
        with run.folder.lock(wait) as lock:
            if lock is None:
                _say(f"{heading}: another process has it. It is waited for after the other runs.")
                queue.append((run, True))
                continue
            settle(run, on_code_change)
            if run.folder.is_finished():
                _say(f"{heading}: already finished")
                continue
            _say(heading + _time_left(durations, [run, *(later for later, _ in queue)]))
            start = time.perf_counter()
            _work(run, lock)
        if run.config.system == "transformer" and run.folder.is_finished():
            durations.append(time.perf_counter() - start)
        write_results(workdir, study, environment, folders)
    return write_results(workdir, study, environment, folders)


def _work(run: Run, lock: int) -> None:
    folder = run.folder
    (folder.path / "result.json").unlink(missing_ok=True)
    arguments = map(str, (folder.workdir, folder.arm, folder.seed, run.corpus))
    # The worker shares the lock, hears of Ctrl-C from this process alone, and dies when its
    # standard input closes, so that nothing trains on after this process is killed.
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", "bigbird_jax.study.worker", *arguments],
        stdin=subprocess.PIPE,
        stdout=2,
        env=_worker_variables(),
        pass_fds=[lock],
        start_new_session=True,
    )

    def stop() -> None:
        os.write(2, b"\nStopping, after saving the step in hand.\n")
        worker.terminate()

    with interrupts.deferred(stop), worker:
        status = worker.wait()
    result = folder.result()
    if status == -signal.SIGKILL and result["status"] == "pending":
        folder.write_failure(
            f"It was killed, most likely for running out of memory. {OUT_OF_MEMORY}"
        )
    elif result["status"] == "pending":
        folder.write_failure(f"Its process ended with status {status}.")
    if not folder.is_finished():
        _say(f"{folder.label} failed: {folder.result()['error']}")


def _probe_environment() -> dict[str, Any]:
    """Asks a process that then ends, so that this one holds none of an accelerator's memory."""
    code = "import json, bigbird_jax.study.environment as e; print(json.dumps(e.describe()))"
    probe = subprocess.run(
        [sys.executable, "-P", "-c", code], capture_output=True, text=True, env=_worker_variables()
    )
    if probe.returncode:
        raise UserError(f"JAX cannot start: {probe.stderr.strip().rpartition(chr(10))[2]}")
    return json.loads(probe.stdout.splitlines()[-1])


def _worker_variables() -> dict[str, str]:
    # A worker must find a user's selector wherever this process found it.
    return {**MALLOC, **os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def _time_left(durations: list[float], runs: Iterable[Run]) -> str:
    count = sum(r.config.system == "transformer" and not r.folder.is_finished() for r in runs)
    if not durations or not count:
        return ""
    left = tqdm.format_interval(count * sum(durations) / len(durations))
    return f" (about {left} left for the grid)"


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
