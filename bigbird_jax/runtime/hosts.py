"""The processes that work on one run together, and the little that they say to each other."""

import dataclasses
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from bigbird_jax.runtime.errors import UserError

T = TypeVar("T")

# How long JAX may wait for the coordinator's name to resolve, as its own default does.
DETECTION_SECONDS = 300


@dataclasses.dataclass(frozen=True)
class Hosts:
    """This process's place among them. All must make the same calls here, in the same order."""

    coordinator: str = ""
    """HOST:PORT, where process 0 listens."""
    count: int = 1
    rank: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.count:
            raise UserError(
                f"There is no process {self.rank} among {self.count}: --processes is at least 1, "
                "and --process-id counts from 0."
            )
        address = re.fullmatch(r".+:(\d+)", self.coordinator)
        if self.count > 1 and not (address and 0 < int(address[1]) < 2**16):
            raise UserError(
                "Several processes need --coordinator HOST:PORT, with the host of process 0 and a "
                f"free port on it, not {self.coordinator!r}."
            )

    @property
    def leads(self) -> bool:
        """Whether this is the one process that reads and writes the runs' folders."""
        return self.rank == 0

    def join(self, wait_seconds: int, timeout_seconds: int) -> None:
        """Waits for the others. From then on, one that falls silent ends them all."""
        if self.count == 1:
            return
        # JAX's own handler would swallow SIGTERM outside the training loop.
        jax.config.update("jax_enable_preemption_service", False)
        is_loopback = self.coordinator.startswith(("127.", "localhost:", "[::1]:"))
        jax.distributed.initialize(
            self.coordinator,
            self.count,
            self.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=self.coordinator if is_loopback else None,
            initialization_timeout=wait_seconds,
            heartbeat_timeout_seconds=timeout_seconds,
            shutdown_timeout_seconds=timeout_seconds,
        )
        counts = [len(jax.local_devices(process)) for process in range(jax.process_count())]
        if len(counts) != self.count or len(set(counts)) > 1:
            raise UserError(
                f"The {self.count} processes must each have as many devices as the others, but JAX "
                f"finds {counts}. Check CUDA_VISIBLE_DEVICES and JAX_LOCAL_DEVICE_IDS."
            )

    def leave(self) -> None:
        """Returns only if all the others leave too, and otherwise aborts this process."""
        if self.count > 1:
            jax.distributed.shutdown()

    def any(self, flag: bool) -> bool:
        """Whether it holds in any process."""
        return flag if self.count == 1 else bool(multihost_utils.process_allgather(flag).any())

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, by rank. The values travel as JSON."""
        if self.count == 1:
            return [value]
        # On a TPU, JAX's process indices follow the wiring and not the ranks.
        text = json.dumps([self.rank, value]).encode()
        longest = int(multihost_utils.process_allgather(len(text)).max())
        # Each size is a program to compile, so there are few of them.
        padded = text.ljust(max(2**14, 1 << longest.bit_length()))
        rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
        return [x for _, x in sorted(json.loads(row.tobytes()) for row in rows)]

    def broadcast(self, array: Any) -> Any:
        """The leader's array. The others give only its shape and type."""
        if self.count == 1:
            return array
        own = np.asarray(array) if self.leads else np.zeros(array.shape, array.dtype)
        return multihost_utils.broadcast_one_to_all(own, self.leads)

    def map(self, function: Callable[[T], Any], items: Sequence[T]) -> Iterator[Any]:
        """Every item's result, in order and in every process, though each is computed by one.

        A process with no item in the last round still attends it. A failure is raised in all.
        """
        for start in range(0, len(items), self.count):
            results, failure = [], None
            try:
                if start + self.rank < len(items):
                    results.append(function(items[start + self.rank]))
            except Exception as error:
                failure = error
            replies = self.gather((results, failure and f"{type(failure).__name__}: {failure}"))
            for rank, (theirs, message) in enumerate(replies):
                if message:
                    raise failure or UserError(f"Process {rank} failed. {message}")
                yield from theirs

    def on_each(self, function: Callable[[], Any]) -> list[Any]:
        """The function's result in each process, by rank. A failure in one is raised in all."""
        return list(self.map(lambda _: function(), range(self.count)))

    def on_leader(self, function: Callable[[], Any]) -> Any:
        """The function's result in the leader, for which the others wait, or else its failure."""
        (result,) = self.map(lambda _: function(), [0])
        return result


ALONE = Hosts()


def find_hosts(coordinator: str, count: int, rank: int | None) -> Hosts:
    """This process's place, from the grid's flags. With the coordinator `auto`, JAX finds it."""
    if coordinator == "auto":
        return _detect(count if count != 1 else None, rank)
    if rank is None and count > 1:
        raise UserError("Several processes each need a --process-id, counting from 0.")
    if rank is None and coordinator:
        raise UserError("--coordinator needs --processes and --process-id too.")
    return Hosts(coordinator, count, rank or 0)


def _detect(count: int | None, rank: int | None) -> Hosts:
    """What `jax.distributed.initialize()` would find. On a TPU VM it asks the metadata server."""
    # The public function would also connect, but only the grid's workers may do that.
    from jax._src.clusters import ClusterEnv

    try:
        coordinator, count, rank, _ = ClusterEnv.auto_detect_unset_distributed_params(
            coordinator_address=None,
            num_processes=count,
            process_id=rank,
            local_device_ids=None,
            cluster_detection_method=None,
            initialization_timeout=DETECTION_SECONDS,
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"JAX cannot find the other processes ({error}). Give --coordinator HOST:PORT, "
            "--processes and --process-id."
        ) from error
    if coordinator is None and count is None:
        print("Warning: JAX finds no cluster, so this process works alone.", file=sys.stderr)
    return find_hosts(coordinator or "", 1 if count is None else count, rank)
