"""What a command does when its output has nowhere to go."""

import os
import signal
import subprocess
import sys

import pytest


def run(body, stdout):
    code = f"from bigbird_jax import cli\ndef main(argv):\n    {body}\ncli.run_command(main)"
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    return subprocess.run(
        [sys.executable, "-c", code],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        check=False,
    )


@pytest.mark.parametrize(
    "body",
    ["print('held in the buffer')", "print('x' * 10**6)", "print('help'); raise SystemExit"],
)
def test_a_command_ends_quietly_when_its_reader_has_left(body):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as output:
        ended = run(body, output)
    assert (ended.returncode, ended.stderr) == (128 + signal.SIGPIPE, "")


def test_another_broken_pipe_is_still_an_error():
    ended = run("raise BrokenPipeError(32, 'Broken pipe', 'fifo')", subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (2, "error: fifo: Broken pipe.\n")
