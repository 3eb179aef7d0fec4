"""A run's orbax checkpoints: the training state by name, its checksum, and the costs so far."""

import json
import shutil
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from bigbird_jax.runtime.errors import UserError
from bigbird_jax.training.step import TrainState

FORMAT_VERSION = 1
KEPT = 2
QUIET_SECONDS = 1.0


class Checkpoints:
    """A folder for each of the last two saved steps. One gets its name only once it is whole.

    A checkpoint holds whole arrays, and says nothing of the devices that it came from.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        # One process saves and restores whole arrays, so orbax must wait for no other.
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        state = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
        registry.add("state", ocp.args.StandardSave, state)
        registry.add("state", ocp.args.StandardRestore, state)
        progress = ocp.JsonCheckpointHandler(multiprocessing_options=alone)
        registry.add("progress", ocp.args.JsonSave, progress)
        options = ocp.CompositeOptions(multiprocessing_options=alone)
        handler = ocp.CompositeCheckpointHandler(
            composite_options=options, handler_registry=registry
        )
        self._orbax = ocp.Checkpointer(handler, multiprocessing_options=alone)

    def save(self, state: TrainState, costs: dict[str, float]) -> None:
        """Returns once the checkpoint is on disk. If that fails, earlier ones stay as they are."""
        arrays, path = _by_name(state), self._folder / str(int(state.step))
        progress = {"format_version": FORMAT_VERSION, "checksum": _checksum(arrays), "costs": costs}
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(arrays), progress=ocp.args.JsonSave(progress)
        )
        self._folder.mkdir(exist_ok=True)
        self._sweep()
        try:
            self._orbax.save(path, args=items)
            for old in self._newest_first()[KEPT:]:
                # Renamed first, so that a half-deleted checkpoint is never taken for a whole one.
                old.rename(old.with_suffix(".old-tmp"))
        except (ValueError, OSError) as error:
            self._sweep_until_quiet()
            raise OSError(f"Cannot save {path}. Is the disk full? {_reason(error)}") from error
        finally:
            self._sweep()

    def restore(
        self, like: TrainState, mend: bool = True
    ) -> tuple[TrainState, dict[str, float]] | None:
        """The newest sound checkpoint, if any, in NumPy arrays. `like` may be abstract.

        With `mend`, a damaged one is moved aside. Without, it is refused, and nothing is written.
        """
        for path in self._newest_first():
            try:
                return self._read(path, like)
            except (UserError, MemoryError, PermissionError, jax.errors.JaxRuntimeError):
                raise
            # orbax reports damage under many types, plain Exception among them.
            except Exception as error:
                if not mend:
                    raise UserError(
                        f"The checkpoint {path} is damaged: {_reason(error)}."
                    ) from error
                aside = path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
                back = f"step {left[0].name}" if (left := self._newest_first()) else "the start"
                print(
                    f"Warning: the checkpoint {path} is damaged ({_reason(error)}). It is kept as "
                    f"{aside.name}, and the run goes back to {back}.",
                    file=sys.stderr,
                )
        return None

    def _read(self, path: Path, like: TrainState) -> tuple[TrainState, dict[str, float]]:
        progress = json.loads((path / "progress" / "metadata").read_bytes())
        if progress["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer bigbird-jax. Upgrade to open it.")
        wanted = {name: np.empty(x.shape, x.dtype) for name, x in _by_name(like).items()}
        items = ocp.args.Composite(state=ocp.args.StandardRestore(wanted))
        arrays = self._orbax.restore(path, args=items)["state"]
        if _checksum(arrays) != progress["checksum"]:
            raise ValueError("its checksum is wrong")
        return jax.tree.unflatten(jax.tree.structure(like), map(arrays.get, wanted)), progress[
            "costs"
        ]

    def _newest_first(self) -> list[Path]:
        steps = [path for path in self._folder.glob("*") if path.name.isdigit()]
        return sorted(steps, key=lambda path: -int(path.name))

    def _sweep(self) -> bool:
        """Removes what is half written or half deleted, and says whether there was any."""
        paths = list(self._folder.glob("*-tmp*"))
        for path in paths:
            shutil.rmtree(path, ignore_errors=True)
        return bool(paths)

    def _sweep_until_quiet(self) -> None:
        """orbax raises when one writer fails. The others go on, and make their folders again.

        It offers no way to wait for them. What outlasts this goes at the next save.
        """
        for _ in range(30):
            if not self._sweep():
                return
            time.sleep(QUIET_SECONDS)


def _by_name(state: TrainState) -> dict[str, Any]:
    """Flat names keep the stored form apart from the classes that Flax and Optax use."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").replace("/", "."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _checksum(arrays: dict[str, Any]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.asarray(arrays[name]).tobytes(), checksum)
    return checksum


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:160] or type(error).__name__
