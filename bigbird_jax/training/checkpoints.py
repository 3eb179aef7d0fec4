"""A run's orbax checkpoints: the training state by name, and the time it took to get there."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from bigbird_jax.errors import UserError
from bigbird_jax.training.step import TrainState

FORMAT_VERSION = 1


class Checkpoints:
    """Keeps the newest checkpoint. A save that is cut short leaves the one before it whole."""

    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._folder = folder.resolve()
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def exist(self) -> bool:
        """Whether there is one to restore."""
        return self._manager.latest_step() is not None

    def save(self, state: TrainState, progress: dict[str, float]) -> None:
        """Returns once the checkpoint is on disk."""
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_name(state)),
            progress=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **progress}),
        )
        self._manager.save(int(state.step), args=items, force=True)

    def restore(self, like: TrainState) -> tuple[TrainState, dict[str, float]]:
        """The newest checkpoint, on this machine's first device. `like` may be abstract."""
        step = self._manager.latest_step()
        here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        wanted = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here)
            for name, x in _by_name(like).items()
        }
        items = ocp.args.Composite(
            state=ocp.args.StandardRestore(wanted), progress=ocp.args.JsonRestore()
        )
        try:
            found = self._manager.restore(step, args=items)
        except (ValueError, OSError, KeyError) as error:
            raise UserError(
                f"The checkpoint {self._folder / str(step)} cannot be read: "
                f"{str(error).splitlines()[0][:200]}. Delete it to train this run again."
            ) from error
        progress = dict(found["progress"])
        if progress.pop("format_version") > FORMAT_VERSION:
            raise UserError(f"{self._folder} was written by a newer bigbird-jax. Upgrade.")
        return jax.tree.unflatten(
            jax.tree.structure(like), map(found["state"].get, wanted)
        ), progress


def _by_name(state: TrainState) -> dict[str, Any]:
    """Flat names keep the stored form apart from the classes that Flax and Optax use."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").replace("/", "."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
