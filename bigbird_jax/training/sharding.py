"""How a step's documents, and the training state, are divided among devices.

There is one mesh axis. Documents are always divided along it, and with `parallel.shard_state` the
weights and the optimiser's state are too (Rajbhandari et al. 2020, stage 3).
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bigbird_jax.config import RunConfig, TrainConfig
from bigbird_jax.runtime.hosts import ALONE, Hosts

T = TypeVar("T")

AXIS = "devices"
# Arrays with this in their names have a first axis of layers.
STACKED = "/layers/"


class Share(NamedTuple):
    """One device's part of a step."""

    passes: int
    documents: int
    """In each pass."""


def share_of(config: TrainConfig, devices: int) -> Share:
    """The fewest passes of at most `batch_size` in which the devices get through a step."""
    documents = math.ceil(config.batch_size * config.accumulate / devices)
    passes = math.ceil(documents / config.batch_size)
    return Share(passes, math.ceil(documents / passes))


def devices_used(config: RunConfig, available: int, processes: int) -> int:
    """How many of its devices each process trains on: all that have a document or a shard."""
    allowed = min(available, config.parallel.devices or available)
    documents = config.train.batch_size * config.train.accumulate
    if config.parallel.shard_state:
        return allowed
    return min(allowed, math.ceil(documents / processes))


def split_axis(name: str, shape: Sequence[int], devices: int) -> int | None:
    """The longest axis of a matrix that the devices divide. Vectors are not worth the traffic."""
    axes = range(STACKED in name, len(shape))
    even = [axis for axis in axes if shape[axis] % devices == 0 and len(axes) > 1]
    return max(even, key=shape.__getitem__, default=None)


def map_named(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, with each leaf's path as a name such as "params/embedding"."""
    return jax.tree.map_with_path(
        lambda path, x: function(jax.tree_util.keystr(path, simple=True, separator="/"), x), tree
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a run's arrays lie. With no mesh, all is on the default device."""

    mesh: Mesh | None = None
    shard_state: bool = False
    hosts: Hosts = ALONE

    @property
    def size(self) -> int:
        """The number of devices, over all processes."""
        return 1 if self.mesh is None else self.mesh.size

    def axis(self, name: str, x: Any) -> int | None:
        """The axis along which this array of the state is split, if any."""
        return split_axis(name, x.shape, self.size) if self.shard_state else None

    def specs(self, tree: Any) -> Any:
        """A `PartitionSpec` for each array of a state, or of its weights."""

        def spec(name: str, x: Any) -> PartitionSpec:
            axis = self.axis(name, x)
            return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)

        return map_named(spec, tree)

    def shardings(self, tree: Any) -> Any:
        """A sharding for each array, or None on one device."""
        if self.mesh is None:
            return None
        return jax.tree.map(functools.partial(NamedSharding, self.mesh), self.specs(tree))

    def place(self, tree: T) -> T:
        """The leader's whole arrays, spread over the devices. The others' may be abstract.

        Arrays that already lie so are left as they are.
        """
        if self.mesh is None:
            return jax.device_put(tree)

        def spread(x: Any, sharding: NamedSharding) -> jax.Array:
            if isinstance(x, jax.Array) and x.sharding == sharding:
                return x
            whole = np.asarray(self.hosts.broadcast(x))
            return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

        return jax.tree.map(spread, tree, self.shardings(tree))

    def whole(self, tree: T) -> T:
        """The arrays on this process's first device alone, as summarizing needs them."""
        return tree if self.mesh is None else jax.tree.map(self._gathered, tree)

    def on_leader(self, tree: T) -> T:
        """The arrays in the leader's memory. No device holds more than one of them whole."""

        def fetch(x: jax.Array) -> np.ndarray | None:
            gathered = self._gathered(x)
            return np.asarray(gathered) if self.hosts.leads else None

        return jax.tree.map(fetch, tree)

    def own_rows(self, config: TrainConfig) -> range:
        """The places in a step's batch that this process fills. Some may lie past its end."""
        rows = math.prod(share_of(config, self.size)) * self.size // self.hosts.count
        first = jax.process_index() * rows if self.hosts.count > 1 else 0
        return range(first, first + rows)

    def place_batch(self, own: T) -> T:
        """The step's batch, from each process's `own_rows`."""
        if self.mesh is None:
            return own
        sharding = NamedSharding(self.mesh, PartitionSpec(AXIS))
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), own)

    def _gathered(self, x: jax.Array) -> jax.Array:
        assert self.mesh is not None
        if not x.is_fully_replicated:
            everywhere = NamedSharding(self.mesh, PartitionSpec())
            x = jax.jit(_same, out_shardings=everywhere)(x).block_until_ready()
        return x.addressable_data(0)


ONE_DEVICE = Layout()


def layout_for(config: RunConfig, hosts: Hosts = ALONE) -> Layout:
    """The run's layout on the devices that JAX finds."""
    count = devices_used(config, jax.local_device_count(), hosts.count)
    if count * hosts.count == 1:
        return ONE_DEVICE
    processes = range(hosts.count) if hosts.count > 1 else [jax.process_index()]
    devices = [device for process in processes for device in jax.local_devices(process)[:count]]
    return Layout(Mesh(devices, (AXIS,)), config.parallel.shard_state, hosts)


def _same(x: jax.Array) -> jax.Array:
    return x
