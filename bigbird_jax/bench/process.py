"""A call in a fresh process, since the allocator reads its settings only at start-up."""

import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from bigbird_jax.runtime.errors import UserError


class BenchmarkFailed(Exception):
    """A peer's output is not ours, or a process died. No figure can be given."""


class OutOfTime(BenchmarkFailed):
    """A process was stopped at its time limit."""


def environment() -> dict[str, str]:
    """The variables that every contestant runs under. The user's own values win."""
    # Imported late, so that each fresh process need not load the grid.
    from bigbird_jax.study.processes import MALLOC

    # JAX would otherwise claim most of a GPU's memory, and leave PyTorch none.
    shared = MALLOC | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return {name: os.environ.get(name, value) for name, value in shared.items()}


def call(function: str, *arguments: Any, timeout: float | None = None) -> Any:
    """What module:function returns. Whatever it prints goes to standard error."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        try:
            status = subprocess.run(
                [sys.executable, "-c", f"import {__name__} as p; p.serve()", function, answer],
                input=pickle.dumps(arguments),
                stdout=2,
                env=os.environ | environment() | {"PYTHONPATH": path},
                check=False,
                timeout=timeout,
            ).returncode
        except subprocess.TimeoutExpired:
            raise OutOfTime("The time ran out. Allow more with --seconds.") from None
        if not answer.exists():
            raise BenchmarkFailed(f"The process that measures ended with status {status}.")
        result = pickle.loads(answer.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def serve() -> None:
    """The other end of `call`."""
    function, answer = sys.argv[1:]
    try:
        result = pkgutil.resolve_name(function)(*pickle.load(sys.stdin.buffer))
    except (UserError, BenchmarkFailed) as error:
        result = error
    except KeyboardInterrupt:
        sys.exit(130)
    Path(answer).write_bytes(pickle.dumps(result))


def say(text: str) -> None:
    """A line of progress."""
    print(text, file=sys.stderr, flush=True)
