"""Checkpoints as one of two processes meets them: in_two_processes.py FOLDER ADDRESS INDEX.

As can happen on a TPU slice, the leader is not the process that JAX numbers 0.
"""

import resource
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src import distributed
from jax.sharding import Mesh

from bigbird_jax.runtime.hosts import Hosts
from bigbird_jax.training.checkpoints import Checkpoints, checkpoints_for
from bigbird_jax.training.sharding import AXIS, Layout
from bigbird_jax.training.step import TrainState


def state_at(step: int) -> TrainState:
    kernel = np.random.default_rng(step).normal(size=(128, 128)).astype(np.float32)
    return TrainState(np.int32(step), {"a/kernel": kernel}, ())


def assert_restores(checkpoints: Checkpoints, layout: Layout, step: int) -> None:
    restored, costs = checkpoints.restore(state_at(0))
    jax.tree.map(np.testing.assert_array_equal, layout.whole(restored), state_at(step))
    assert costs == {"train_seconds": step}


def main(folder: Path, address: str, index: int) -> None:
    Hosts(address, 2, index).join(wait_seconds=120, timeout_seconds=60)
    hosts = Hosts(address, 2, 1 - index)
    distributed.global_state.process_id = hosts.rank
    layout = Layout(Mesh(jax.devices(), (AXIS,)), True, hosts)
    for name in (f"of_rank_{hosts.rank}", "shared"):
        checkpoints = checkpoints_for(folder / name, layout)
        for step in (1, 2):
            checkpoints.save(layout.place(state_at(step)), {"train_seconds": step})
        assert_restores(checkpoints, layout, 2)

    # Only one process finds no room, and the other must not be left waiting for it.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if not hosts.leads:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    with pytest.raises(OSError, match="disk full"):
        checkpoints.save(layout.place(state_at(3)), {})
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_restores(checkpoints, layout, 2)

    # Only one finds its shards damaged, and both go back.
    def damage() -> None:
        files = folder.glob("shared/2/state/ocdbt.process_0/d/*")
        max(files, key=lambda x: x.stat().st_size).write_bytes(b"")

    hosts.on_leader(damage)
    assert_restores(checkpoints, layout, 1)
    hosts.leave()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
