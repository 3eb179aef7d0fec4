"""The least work that a token or a training step needs, and how fast the machine can do it."""

import concurrent.futures
import functools
import os

import jax
import numpy as np

from bigbird_jax.attention.graph import build_graph
from bigbird_jax.bench.race import Entry
from bigbird_jax.systems.transformer import EncoderDecoder

# Far more than any cache holds.
BYTES_READ = 2**29


def reading_memory() -> Entry:
    """Reads `BYTES_READ` bytes once, with all the cores or with the accelerator."""
    if jax.default_backend() != "cpu":
        numbers = jax.numpy.ones(BYTES_READ // 4)
        return Entry(functools.partial(jax.jit(jax.numpy.max), numbers))
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    parts = np.array_split(np.ones(BYTES_READ // 4, np.int32), cores)
    pool = concurrent.futures.ThreadPoolExecutor(cores)
    return Entry(lambda: list(pool.map(np.max, parts)))


def bytes_per_token(system: EncoderDecoder) -> int:
    """What a token must read of the decoder's weights, the memory, and the earlier tokens."""
    shape, config, (_, weights) = system.card.shape, system.config, system.search_weights

    def size(tree: object) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(tree))

    used_once = sum(size((layer.cross.key, layer.cross.value)) for layer in weights.decoder)
    keys_and_values = 2 * shape.decoder_layers * shape.num_heads * shape.head_dim
    memory = config.data.max_input_length * weights.output_ExV.values.dtype.itemsize
    # On average, half of the summary comes before a token. Beams may share all of it.
    earlier = 4 * config.decode.max_length // 2
    return (
        size((weights.decoder, weights.output_ExV))
        - used_once
        + keys_and_values * (memory + earlier)
    )


def training_flops(system: EncoderDecoder) -> int:
    """Those of a step's products. A linear layer has three, and attention seven for each pair."""
    shape, spec = system.card.shape, system.spec
    source, target, pattern = spec.max_source_length, spec.max_target_length, spec.encoder.pattern
    flops = 6 * shape.vocab_size * shape.width * target
    for name, x in spec.shapes.items():
        reads_source = name.startswith("encoder/") or "cross/key" in name or "cross/value" in name
        flops += 6 * x.size * (source if reads_source else target) * name.endswith("/kernel")
    assert pattern is not None, "The benchmark trains a sparse arm."
    count = -(-source // pattern.block_size)
    graph = build_graph(pattern, np.ones(count, bool))  # type: ignore[arg-type]
    ordinary = (graph.fixed_NxM >= 0).sum(1) + np.minimum(graph.open_NxN.sum(1), pattern.num_extra)
    tiles = int(np.where(graph.is_global_N, count, ordinary).sum())
    pairs = shape.encoder_layers * tiles * pattern.block_size**2
    pairs += shape.decoder_layers * target * (source + target // 2)
    return flops + 14 * pairs * shape.num_heads * shape.head_dim
