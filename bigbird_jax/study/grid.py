"""Running a study: each run in a process of its own, one after another."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import filelock
from tqdm import tqdm

from bigbird_jax.config import StudyConfig
from bigbird_jax.errors import UserError
from bigbird_jax.study.environment import device_notes
from bigbird_jax.study.plan import Run, plan
from bigbird_jax.study.results import write_results

# Fresh pages are dear, so glibc keeps what a step frees for the next one.
MALLOC = {"MALLOC_TRIM_THRESHOLD_": "8000000000", "MALLOC_MMAP_THRESHOLD_": "4000000000"}


def run_grid(study: StudyConfig, workdir: Path) -> dict[str, Any]:
    """Finishes each run that is not finished, and returns the contents of results.json.

    This process never starts JAX's backend, so it holds none of an accelerator's memory.
    """
    workdir = workdir.expanduser().resolve()
    runs, notes = plan(study, workdir)
    environment = _probe_environment()
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        write_results(workdir, study, environment, [run.folder for run in runs])
    except OSError as error:
        raise UserError(f"Cannot write to the work folder {workdir}: {error.strerror}.") from error
    _say("\n".join([*device_notes(environment), *notes, f"Work folder: {workdir}"]))

    durations: list[float] = []
    for number, run in enumerate(runs):
        heading = f"[{number + 1}/{len(runs)}] {run.folder.label}"
        if run.folder.is_finished():
            _say(f"{heading}: already finished")
            continue
        _say(heading + _time_left(durations, runs[number:]))
        start = time.perf_counter()
        _run(run)
        if run.config.system == "transformer" and run.folder.is_finished():
            durations.append(time.perf_counter() - start)
        write_results(workdir, study, environment, [run.folder for run in runs])
    return write_results(workdir, study, environment, [run.folder for run in runs])


def _run(run: Run) -> None:
    folder = run.folder
    folder.path.mkdir(parents=True, exist_ok=True)
    try:
        lock = folder.lock().acquire()
    except filelock.Timeout:
        _say(f"{folder.label} is being run by another process, and is left to it.")
        return
    with lock:
        run.check_folder()
        if folder.is_finished():
            return
        if not folder.has_work():
            # What a failed start left behind may stem from other settings.
            (folder.path / "tokenizer.json").unlink(missing_ok=True)
            shutil.rmtree(folder.workdir / "tensorboard" / folder.name, ignore_errors=True)
        (folder.path / "result.json").unlink(missing_ok=True)
        folder.write("run.json", run.request())
        status = _work(run)
        if folder.result()["status"] == "pending":
            hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
            folder.write_failure(f"Its process ended with status {status}.{hint}")
    if not folder.is_finished():
        _say(f"{folder.label} failed: {folder.result()['error']}")


def _work(run: Run) -> int:
    arguments = (str(run.folder.workdir), run.folder.arm, str(run.folder.seed))
    command = [sys.executable, "-m", "bigbird_jax.study.worker", *arguments]
    # In a session of its own, the worker misses Ctrl-C, and ends quietly when its pipe closes.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=2, env=_worker_variables(), start_new_session=True
    ) as worker:
        return worker.wait()


def _probe_environment() -> dict[str, Any]:
    code = "import json, bigbird_jax.study.environment as e; print(json.dumps(e.describe()))"
    probe = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=_worker_variables()
    )
    if probe.returncode:
        raise UserError(f"JAX cannot start: {probe.stderr.strip().rpartition(chr(10))[2]}")
    return json.loads(probe.stdout.splitlines()[-1])


def _worker_variables() -> dict[str, str]:
    # A worker must find a user's selector wherever this process found it.
    return {**MALLOC, **os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def _time_left(durations: list[float], runs: list[Run]) -> str:
    count = sum(r.config.system == "transformer" and not r.folder.is_finished() for r in runs)
    if not durations or not count:
        return ""
    left = tqdm.format_interval(count * sum(durations) / len(durations))
    return f" (about {left} left for the grid)"


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
