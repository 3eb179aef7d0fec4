import resource
import time
import zlib

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from bigbird_jax.config import TrainConfig
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.training.checkpoints import Checkpoints
from bigbird_jax.training.step import TrainState, initial_state


def state_at(step, optimizer="adam"):
    params = {"a/kernel": np.random.default_rng(step).normal(size=(130, 130)).astype(np.float32)}
    return jax.tree.map(lambda x: x + step, initial_state(TrainConfig(optimizer=optimizer), params))


@pytest.fixture
def saved(tmp_path):
    for step in (1, 2, 10):
        Checkpoints(tmp_path).save(state_at(step), {"train_seconds": step})
    return tmp_path


def assert_restores(folder, state):
    restored, costs = Checkpoints(folder).restore(jax.eval_shape(lambda: state))
    jax.tree.map(np.testing.assert_array_equal, restored, state)
    assert costs == {"train_seconds": state.step}


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "adafactor"])
def test_a_checkpoint_restores_the_state_exactly(optimizer, tmp_path):
    state = state_at(3, optimizer)
    assert Checkpoints(tmp_path).restore(state) is None
    Checkpoints(tmp_path).save(state, {"train_seconds": 3})
    assert_restores(tmp_path, state)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: path.write_bytes(path.read_bytes()[:100]),
        lambda path: path.unlink(),
        lambda path: (
            next(p for p in path.parents if p.name == "10")
            .joinpath("progress/metadata")
            .write_text("")
        ),
    ],
)
def test_a_damaged_checkpoint_falls_back_with_a_warning_and_is_kept(saved, damage, capsys):
    damage(
        max((p for p in (saved / "10").rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    )
    assert_restores(saved, state_at(2))
    assert "goes back to step 2" in capsys.readouterr().err
    assert [path.name[:10] for path in sorted(saved.iterdir())] == ["2", "damaged-10"]


@pytest.mark.parametrize("costs", [{}, {"x" * 30_000: 0}], ids=["for the state", "for the costs"])
def test_a_save_that_finds_no_room_leaves_the_last_checkpoints_whole(saved, costs):
    params = {f"{i}/kernel": state_at(i).params["a/kernel"] for i in range(30)}
    state = initial_state(TrainConfig(), params)._replace(step=np.int32(11))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="Is the disk full"):
            Checkpoints(saved).save(state, costs)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    time.sleep(0.5)  # A writer that was still at work would make its folder again.
    assert sorted(path.name for path in saved.iterdir()) == ["10", "2"]
    assert_restores(saved, state_at(10))


def test_a_checkpoint_as_releases_wrote_it_is_restored(tmp_path):
    state = TrainState(np.int32(5), {"a/kernel": np.eye(3, dtype=np.float32)}, ())
    arrays = {"params.a.kernel": state.params["a/kernel"], "step": np.asarray(state.step)}
    checksum = zlib.crc32(b"".join(x.tobytes() for x in arrays.values()))
    progress = {"format_version": 1, "checksum": checksum, "costs": {"train_seconds": 5}}
    items = {"state": ocp.args.StandardSave(arrays), "progress": ocp.args.JsonSave(progress)}
    ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(
        tmp_path / "5", args=ocp.args.Composite(**items)
    )
    assert_restores(tmp_path, state)


def test_a_newer_format_is_not_taken_for_damage(saved):
    (saved / "10/progress/metadata").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="newer"):
        Checkpoints(saved).restore(state_at(10))
