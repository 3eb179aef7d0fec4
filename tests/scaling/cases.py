"""A very small study, and several processes of it on this machine's loopback."""

import json
import os
import socket
import subprocess

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.study.cases import ROOT, command

# Five documents a step and three papers to score divide evenly among neither 2 processes nor 4
# devices.
FLAGS = {
    "train.steps": 6,
    "train.accumulate": 5,
    "train.checkpoint_every": 2,
    "train.eval_every": 6,
    "train.warmup_steps": 2,
    "model.architecture.vocab_size": 300,
    "model.architecture.decoder_layers": 1,
    "data.max_input_length": 64,
    "data.max_target_length": 12,
    "decode.max_length": 12,
}


def start(workdir, arms, *more, devices=1, variables=None, code=ROOT, report=False):
    """A grid, whose two streams go to one pipe."""
    flags = (f"--config.{name}={value}" for name, value in FLAGS.items())
    variables = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu", **(variables or {})}
    return subprocess.Popen(
        command(workdir, arms, *flags, *more, report=report),
        cwd=code,
        env=os.environ | {"PYTHONPATH": str(code)} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def ended(*grids):
    """Their exit statuses and outputs, once no worker is left either."""
    outputs = [grid.communicate()[0] for grid in grids]
    return [grid.returncode for grid in grids], outputs


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def two_places():
    """The flags of process 0 and of process 1."""
    address = free_address()
    return [("--processes=2", f"--process-id={i}", f"--coordinator={address}") for i in (0, 1)]


def curve(workdir, arm, name):
    events = EventAccumulator(str(workdir / "tensorboard" / arm / "seed_0")).Reload()
    return {event.step: event.value for event in events.Scalars(name)}


def result_of(workdir, arm, seed=0):
    return json.loads((workdir / arm / f"seed_{seed}/result.json").read_text())
