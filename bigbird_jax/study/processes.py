"""Starting the processes that use the devices. The grid's own process uses none."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from bigbird_jax.runtime import interrupts
from bigbird_jax.runtime.errors import UserError

# Fresh pages are dear, so glibc keeps what a step frees for the next one.
MALLOC = {"MALLOC_TRIM_THRESHOLD_": "8000000000", "MALLOC_MMAP_THRESHOLD_": "4000000000"}
# A worker's exit status when its run failed, and when it was interrupted, in every process alike.
FAILED, INTERRUPTED = 3, 130


def run_module(name: str, order: dict[str, Any], locks: Sequence[int] = (), stdout: int = 2) -> int:
    """The exit status of a module of this package, which is given the order as JSON."""
    # It shares the locks, hears of Ctrl-C from this process alone, and dies when its standard
    # input closes, so that nothing trains on after this process is killed.
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", f"bigbird_jax.study.{name}", json.dumps(order)],
        stdin=subprocess.PIPE,
        stdout=stdout,
        env=_variables(),
        pass_fds=locks,
        start_new_session=True,
    )

    def stop() -> None:
        os.write(2, b"\nStopping, after saving the step in hand.\n")
        child.terminate()

    with interrupts.deferred(stop), child:
        return child.wait()


def exit_with_parent() -> None:
    """The other half of `run_module`, for a thread of the child."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def probe_environment() -> dict[str, Any]:
    """Asks a process that then ends, so that this one holds none of an accelerator's memory."""
    code = "import json, bigbird_jax.study.environment as e; print(json.dumps(e.describe()))"
    probe = subprocess.run(
        [sys.executable, "-P", "-c", code], capture_output=True, text=True, env=_variables()
    )
    if probe.returncode:
        raise UserError(f"JAX cannot start: {probe.stderr.strip().rpartition(chr(10))[2]}")
    return json.loads(probe.stdout.splitlines()[-1])


def _variables() -> dict[str, str]:
    # A worker must find a user's selector wherever this process found it.
    return {**MALLOC, **os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
