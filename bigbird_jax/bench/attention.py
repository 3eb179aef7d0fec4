"""The `attention` benchmark: one call, forward and backward, against the peers'."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from bigbird_jax.attention import BlockPattern
from bigbird_jax.bench import workload
from bigbird_jax.bench.race import Entry, Part, Race, check_close
from bigbird_jax.bench.settings import AttentionSettings
from bigbird_jax.bench.workload import Inputs

NOTES = [
    "sdpa is PyTorch's fused full attention, and does the work of full. flex is compiled "
    "FlexAttention on bigbird's own blocks. huggingface is BigBird's block-sparse function as it "
    "ships; recent versions also fill in a length x length table of weights.",
    "Each peer's output, and its gradients where they are timed, agreed with ours on its graph.",
    "+bias is T5's relative bias, as in the grid; backward, its gradient is computed too. unfused "
    "is the portable path. The floor is the time of bigbird's products at the matmul rate, which "
    "is that of one large product. Each pair of blocks has 2 products forward and 5 backward.",
]
# The arms that are timed beside bigbird and full.
WITHOUT_BIAS = ("bayes", "bayes+remainder")
WITH_BIAS = ("bigbird", "aft", "aft_sparse", "aft_bayes")


def run(settings: AttentionSettings) -> dict[str, Any]:
    """A table for each part, and the ratios."""
    parts = {"forward": _forward, "backward": _backward, "long": _long}
    results = [parts[name](settings) for name in settings.only or parts]
    return {
        "tables": [table for table, _ in results],
        "ratios": [each for _, ratios in results for each in ratios],
        "notes": NOTES,
    }


def _forward(settings: AttentionSettings) -> Part:
    race = Race(f"forward, {settings.length:,} tokens", settings.without)
    table, ratios = _race_all(race, settings, None, products=2)
    return table, [*ratios, race.speed_over("bigbird", "flex")]


def _backward(settings: AttentionSettings) -> Part:
    race = Race(f"forward and backward, {settings.length:,} tokens", settings.without)
    cotangent = workload.make_cotangent(settings, settings.length)
    return _race_all(race, settings, cotangent, products=7)


def _long(settings: AttentionSettings) -> Part:
    race = Race(f"forward, {settings.long_length:,} tokens")
    inputs = workload.make_inputs(settings, settings.long_length).without_bias()
    for arm in ("bigbird", "bayes"):
        _add(race, settings, arm, inputs)
    return race.run(settings.repeats), [race.time_over("bayes", "bigbird")]


def _race_all(
    race: Race, settings: AttentionSettings, cotangent: Array | None, products: int
) -> Part:
    """Times every arm, the peers, and one large product, for `products` a pair of blocks."""
    biased = workload.make_inputs(settings, settings.length)
    connected_HxNxN = _against_peers(race, settings, biased.without_bias(), cotangent)
    for arms, inputs in ((WITHOUT_BIAS, biased.without_bias()), (WITH_BIAS, biased)):
        for arm in arms:
            _add(race, settings, arm, inputs, cotangent)

    flops = 2 * products * int(connected_HxNxN.sum()) * settings.block_size**2 * settings.head_dim
    table = race.run_beside_matmul(settings.repeats, flops, settings.length, settings.precision)
    others = [*WITHOUT_BIAS, *(f"{arm}+bias" for arm in WITH_BIAS)]
    return table, [
        race.share_of_rate("bigbird", table["floor"]["seconds"]),
        *(race.time_over(x, "bigbird") for x in others),
        race.speed_over("full", "sdpa"),
        race.speed_over("bigbird", "huggingface"),
    ]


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
    path = workload.path(arm, settings, inputs)
    result = race.add(name, entry(), path=path)
    if path == "portable":
        return result
    unfused = race.add(f"{name} unfused", entry(fused=False), path="portable")
    # Rounding may change which blocks the Bayesian selector picks.
    if "bayes" not in arm:
        check_close(f"{name} unfused", unfused, result, settings.precision)
    return result


def _entry(
    arm: str, block: int, inputs: Inputs, cotangent: Array | None, fused: bool = True
) -> Entry:
    return workload.entry(workload.forward(arm, block, fused), inputs, cotangent)
