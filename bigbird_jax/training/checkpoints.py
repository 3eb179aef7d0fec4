"""A run's orbax checkpoints: the training state by name, its checksum, and the costs so far."""

import functools
import json
import logging
import operator
import shutil
import sys
import tempfile
import time
import traceback
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl import flags
from etils import epath

from bigbird_jax.runtime import files, interrupts
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.hosts import Hosts
from bigbird_jax.training.sharding import ONE_DEVICE, Layout
from bigbird_jax.training.step import TrainState

FORMAT_VERSION = 1
KEPT = 2
QUIET_SECONDS = 1.0

Costs = dict[str, float]


class Checkpoints:
    """A folder for each of the last two saved steps. One gets its name only once it is whole.

    Each process of the layout writes and reads only its own shards, so all must see the folder and
    make the same calls. A checkpoint can be restored under any other layout.
    """

    def __init__(self, folder: Path, layout: Layout = ONE_DEVICE) -> None:
        self._folder, self._layout, self._hosts = folder.resolve(), layout, layout.hosts
        if jax.process_count() > 1:
            # Only orbax's process 0 writes NumPy arrays, whatever its `primary_host`. That must be
            # our leader, which on a TPU it otherwise need not be: JAX numbers them by their wiring.
            flags.FLAGS.set_default("experimental_orbax_use_distributed_process_id", True)
            flags.FLAGS.mark_as_parsed()
        _silence_abandoned_tasks()
        # Not an `ocp.Checkpointer`: where one process fails, it leaves the others waiting.
        self._orbax = ocp.StandardCheckpointHandler()

    def save(self, state: TrainState, costs: Costs) -> None:
        """Returns once the checkpoint is on disk. If that fails, earlier ones stay as they are."""
        arrays, path = _by_name(state), self._folder / str(int(state.step))
        if self._hosts.count < jax.process_count():
            # Among several processes, orbax refuses a JAX array that only one of them has.
            arrays = jax.device_get(arrays)
        checksum = _checksum(arrays, self._hosts)
        progress = {"format_version": FORMAT_VERSION, "checksum": checksum, "costs": costs}
        partial = epath.Path(path.with_suffix(".orbax-tmp"))

        def begin() -> None:
            self._sweep()
            for name in ("state", "progress"):
                (partial / name).mkdir(parents=True)

        def write_shards() -> None:
            self._orbax.save(partial / "state", args=ocp.args.StandardSave(arrays))

        def commit() -> None:
            self._orbax.finalize(partial / "state")
            files.write_json(Path(partial, "progress", "metadata"), progress)
            Path(partial).rename(path)
            for old in self._newest_first()[KEPT:]:
                # Renamed first, so that a half-deleted checkpoint is never taken for a whole one.
                old.rename(old.with_suffix(".old-tmp"))
            self._sweep()

        try:
            self._hosts.on_leader(begin)
            self._hosts.on_each(write_shards)
            self._hosts.on_leader(commit)
        except (ValueError, OSError) as error:
            self._sweep_until_quiet()
            raise OSError(f"Cannot save {path}. Is the disk full? {_reason(error)}") from error

    def restore(self, like: TrainState, mend: bool = True) -> tuple[TrainState, Costs] | None:
        """The newest sound checkpoint, if any: in the layout's shards, or else in NumPy arrays.

        `like` may be abstract. With `mend`, a damaged checkpoint is moved aside. Without, it is
        refused, and nothing is written.
        """
        for step in self._hosts.on_leader(lambda: [x.name for x in self._newest_first()]):
            path = self._folder / step
            try:
                return self._read(path, like)
            except _Damaged as damage:
                if not mend:
                    raise UserError(
                        f"The checkpoint {path} is damaged: {damage}. Remove the run's result.json "
                        "and run its grid again, which goes on from the last sound checkpoint."
                    ) from damage
                self._hosts.on_leader(functools.partial(self._set_aside, path, str(damage)))
        return None

    def _read(self, path: Path, like: TrainState) -> tuple[TrainState, Costs]:
        """Raises `_Damaged` in every process, if any finds its own shards so."""
        if (shardings := self._layout.shardings(like)) is None:
            empty = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
        else:
            empty = jax.tree.map(
                lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), like, shardings
            )
        arrays, progress = _by_name(empty), dict[str, Any]()

        def read_shards() -> str | None:
            try:
                progress.update(json.loads((path / "progress" / "metadata").read_bytes()))
                if progress["format_version"] > FORMAT_VERSION:
                    raise UserError(
                        f"{path} was written by a newer bigbird-jax. Upgrade to open it."
                    )
                wanted = ocp.args.StandardRestore(arrays)
                # Ctrl-C would close orbax's event loop under reads that are still in flight.
                with interrupts.deferred():
                    arrays.update(self._orbax.restore(epath.Path(path, "state"), args=wanted))
            except (UserError, MemoryError, PermissionError, jax.errors.JaxRuntimeError):
                raise
            # orbax reports damage under many types, plain Exception among them.
            except Exception as error:
                return _reason(error)
            return None

        if reasons := list(filter(None, self._hosts.on_each(read_shards))):
            raise _Damaged(reasons[0])
        if _checksum(arrays, self._hosts) != progress.get("checksum"):
            raise _Damaged("its checksum is wrong")
        if "costs" not in progress:
            raise _Damaged("it has no costs")
        return jax.tree.unflatten(jax.tree.structure(like), arrays.values()), progress["costs"]

    def _set_aside(self, path: Path, reason: str) -> None:
        aside = path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
        back = f"step {left[0].name}" if (left := self._newest_first()) else "the start"
        print(
            f"Warning: the checkpoint {path} is damaged ({reason}). It is kept as {aside.name}, "
            f"and the run goes back to {back}.",
            file=sys.stderr,
        )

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


class LeaderCheckpoints(Checkpoints):
    """The same checkpoints, in a folder that only the leader uses. It handles whole arrays."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        super().__init__(folder)
        self._spread = layout

    def save(self, state: TrainState, costs: Costs) -> None:
        whole = self._spread.on_leader(state)
        self._spread.hosts.on_leader(functools.partial(super().save, whole, costs))

    def restore(self, like: TrainState, mend: bool = True) -> tuple[TrainState, Costs] | None:
        state, restore = like, super().restore

        def read() -> Costs | None:
            nonlocal state
            state, costs = restore(like, mend) or (like, None)
            return costs

        costs = self._spread.hosts.on_leader(read)
        return None if costs is None else (self._spread.place(state), costs)


def checkpoints_for(folder: Path, layout: Layout) -> Checkpoints:
    """A run's checkpoints. Every process calls this, with its own path to the folder."""
    hosts = layout.hosts
    if hosts.count == 1 or (layout.shard_state and _is_shared(folder, hosts)):
        return Checkpoints(folder, layout)
    # Without `shard_state`, the leader has a copy of everything already.
    if layout.shard_state and hosts.leads:
        print(
            "Warning: the processes do not share a work folder, so each checkpoint is gathered in "
            "the memory of process 0. Give them one folder, and each writes its own shards.",
            file=sys.stderr,
        )
    return LeaderCheckpoints(folder, layout)


class _Damaged(Exception):
    """Why a checkpoint cannot be used."""


def _is_shared(folder: Path, hosts: Hosts) -> bool:
    """Whether what the leader puts in its folder appears in everyone's."""

    def leave_mark() -> str:
        folder.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp("-tmp", dir=folder)).name

    mark = folder / hosts.on_leader(leave_mark)
    seen = hosts.on_each(mark.exists)
    hosts.on_leader(mark.rmdir)
    return all(seen)


@functools.cache
def _silence_abandoned_tasks() -> None:
    """A failure or an interrupt is raised once. Each of orbax's tasks would also print its own."""
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())
    logging.getLogger("absl").addFilter(lambda x: not (x.exc_info and "orbax" in x.pathname))
    report = sys.unraisablehook

    def report_others(event: Any) -> None:
        from_orbax = any("orbax" in x.filename for x in traceback.extract_tb(event.exc_traceback))
        if not from_orbax and str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = report_others


def _by_name(state: TrainState) -> dict[str, Any]:
    """Flat names keep the stored form apart from the classes that Flax and Optax use."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").replace("/", "."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _checksum(arrays: dict[str, Any], hosts: Hosts) -> int:
    """The CRC-32 of the whole arrays' bytes, though no process need have them whole.

    A CRC is linear in XOR. So each process takes that of its own shards, with zeros in place of
    the rest. A start of all ones, undone at the end, cancels the constant that zlib adds.
    """
    start = 0 if hosts.leads else 0xFFFFFFFF
    checksum = start
    for name in sorted(arrays):
        checksum = zlib.crc32(_own_part(arrays[name]).ravel().view(np.uint8).data, checksum)
    return functools.reduce(operator.xor, hosts.gather(checksum ^ start))


def _own_part(x: Any) -> np.ndarray:
    """The array with zeros for other processes' shards. Of several copies, the first counts."""
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    part = np.zeros(x.shape, x.dtype)
    for shard in x.addressable_shards:
        if shard.replica_id == 0:
            part[shard.index] = shard.data
    return part


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:160] or type(error).__name__
