"""The `attention` benchmark: one call, forward and backward, against the peers'."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bigbird_jax.attention import BlockPattern
from bigbird_jax.bench import workload
from bigbird_jax.bench.race import Entry, Race, check_close
from bigbird_jax.bench.settings import AttentionSettings
from bigbird_jax.bench.workload import Inputs

NOTES = [
    "sdpa is PyTorch's fused full attention, and does the work of full. flex is compiled "
    "FlexAttention on bigbird's own blocks. huggingface is BigBird's block-sparse function as it "
    "ships; recent versions also fill in a length x length table of weights.",
    "Each peer's output, and its gradients where they are timed, agreed with ours on its graph.",
    "+bias is T5's relative bias, as in the grid. The floor is the time of bigbird's products at "
    "the rate of one large product.",
]


def run(settings: AttentionSettings) -> dict[str, Any]:
    """A table for each part, and the targets."""
    parts = {"forward": _forward, "backward": _backward, "long": _long}
    results = [parts[name](settings) for name in settings.only or parts]
    return {
        "tables": [table for table, _ in results],
        "targets": [each for _, targets in results for each in targets],
        "notes": NOTES,
    }


def _forward(settings: AttentionSettings) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    race = Race(f"forward, {settings.length:,} tokens", settings.without)
    biased = workload.make_inputs(settings, settings.length)
    inputs = biased.without_bias()
    connected_HxNxN = _against_peers(race, settings, inputs, None)
    _add(race, settings, "bayes", inputs)
    for arm in ("bigbird", "aft", "aft_sparse", "aft_bayes"):
        _add(race, settings, arm, biased)

    side = settings.length // 2 if jax.default_backend() == "cpu" else 2 * settings.length
    matrix = jax.random.normal(jax.random.key(0), (side, side), settings.precision)
    race.add("large product", Entry(functools.partial(jax.jit(jnp.matmul), matrix, matrix)))
    table = race.run(settings.repeats)
    rate = 2 * side**3 / table["entries"].pop()["seconds"]["median"]
    flops = 4 * int(connected_HxNxN.sum()) * settings.block_size**2 * settings.head_dim
    table["floor"] = {"flops": flops, "flops_per_second": rate, "seconds": flops / rate}
    return table, [
        race.speed_target("bigbird", "flex", 1.8),
        race.speed_target("bigbird", "huggingface", 5),
        race.time_target("bayes", "bigbird", 1.75),
        race.time_target("aft+bias", "bigbird", 1),
        race.time_target("aft_sparse+bias", "bigbird", 1),
    ]


def _backward(settings: AttentionSettings) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    race = Race(f"forward and backward, {settings.length:,} tokens", settings.without)
    inputs = workload.make_inputs(settings, settings.length).without_bias()
    cotangent = jax.random.normal(jax.random.key(1), inputs.qkv[0].shape, settings.precision)
    _against_peers(race, settings, inputs, cotangent)
    return race.run(settings.repeats), [race.speed_target("bigbird", "huggingface", 4.5)]


def _long(settings: AttentionSettings) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    race = Race(f"forward, {settings.long_length:,} tokens")
    inputs = workload.make_inputs(settings, settings.long_length).without_bias()
    for arm in ("bigbird", "bayes"):
        _add(race, settings, arm, inputs)
    return race.run(settings.repeats), [race.time_target("bayes", "bigbird", 1.75)]


def _against_peers(
    race: Race, settings: AttentionSettings, inputs: Inputs, cotangent: Array | None
) -> np.ndarray:
    """Enters bigbird, full and the three peers. Returns the blocks that bigbird connects."""
    block = settings.block_size
    sparse, full = (_add(race, settings, arm, inputs, cotangent) for arm in ("bigbird", "full"))
    picks = jax.jit(lambda x: workload.forward("bigbird", block)(x).extra)(inputs)
    connected_HxNxN = workload.connected_blocks(np.asarray(picks[0]))
    # Imported only when called, so that a machine without PyTorch shows its peers as missing.
    peers = functools.partial(importlib.import_module, "bigbird_jax.bench.attention_peers")

    def add_peer(name: str, arguments: tuple[Any, ...], ours: Callable[[], Any]) -> None:
        race.add_peer(
            name,
            lambda: peers().entry(getattr(peers(), name)(*arguments), inputs.qkv, cotangent),
            lambda got: check_close(name, peers().in_our_layout(got), ours(), settings.precision),
        )

    add_peer("sdpa", (), lambda: full)
    add_peer("flex", (connected_HxNxN, block), lambda: sparse)
    add_peer(
        "huggingface",
        (inputs.qkv[0].shape, BlockPattern(block), settings.precision),
        _entry("bigbird_hf", block, inputs, cotangent),
    )
    return connected_HxNxN


def _add(
    race: Race,
    settings: AttentionSettings,
    arm: str,
    inputs: Inputs,
    cotangent: Array | None = None,
) -> list[Array]:
    """Enters an arm, and where it runs fused, the same arm unfused. Returns its result."""
    name = arm if inputs.bias is None else f"{arm}+bias"
    entry = functools.partial(_entry, arm, settings.block_size, inputs, cotangent)
    path = workload.path(arm, settings)
    result = race.add(name, entry(), path=path)
    if path == "portable":
        return result
    unfused = race.add(f"{name} unfused", entry(fused=False), path="portable")
    # Rounding may change which blocks the Bayesian selector picks.
    if arm != "bayes":
        check_close(f"{name} unfused", unfused, result, settings.precision)
    return result


def _entry(
    arm: str, block: int, inputs: Inputs, cotangent: Array | None, fused: bool = True
) -> Entry:
    forward = workload.forward(arm, block, fused)
    if cotangent is None:
        return Entry(functools.partial(jax.jit(lambda x: [forward(x).output]), inputs))
    return Entry(functools.partial(jax.jit(workload.backward(forward)), inputs, cotangent))
