"""Tiny models and batches."""

import dataclasses

import jax
import numpy as np

from bigbird_jax.config import ARMS, Architecture, AttentionConfig
from bigbird_jax.data.batches import Batch
from bigbird_jax.decoding.constraints import Marks
from bigbird_jax.decoding.search import search
from bigbird_jax.models.transformer import ModelSpec

T5 = Architecture(
    vocab_size=24,
    width=16,
    num_heads=2,
    head_dim=8,
    mlp_width=32,
    encoder_layers=2,
    decoder_layers=2,
    relative_buckets=8,
    relative_distance=12,
)
VASWANI = dataclasses.replace(
    T5,
    positions="sinusoidal",
    norm="layer",
    norm_position="post",
    use_bias=True,
    scale_embeddings=True,
    scale_logits=False,
    scale_queries=True,
)
BART = dataclasses.replace(
    VASWANI, positions="learned", max_positions=16, embedding_norm=True, logit_bias=True
)
SIX_ARMS = ["aft", "bigbird", "aft_sparse", "bayes", "aft_bayes", "full"]
END = 1


def make_spec(arm="full", shape=T5, seed=0, **attention):
    own = {name.removeprefix("attention."): value for name, value in ARMS[arm].items()}
    small = {"block_size": 4, "num_extra": 1, "aft_rank": 4, "aft_window": 5}
    return ModelSpec(shape, AttentionConfig(**small | own | attention), 48, 24, seed)


def random_params(spec, deviation=0.3):
    """Unlike fresh weights, these leave no bias at 0 and no scale at 1."""
    rng = np.random.default_rng(0)
    return {
        name: jax.numpy.asarray(name.endswith("scale") + rng.normal(0, deviation, x.shape), x.dtype)
        for name, x in jax.eval_shape(spec.init).items()
    }


def make_batch(source_lengths=(40, 29), target_lengths=(20, 7)):
    rng = np.random.default_rng(0)

    def tokens(lengths):
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        ids = rng.integers(2, T5.vocab_size, mask.shape, dtype=np.int32) * mask
        ids[np.arange(len(ids)), np.array(lengths) - 1] = END
        return ids, mask

    source, (target, target_mask) = tokens(source_lengths), tokens(target_lengths)
    return Batch(*source, np.insert(target[:, :-1], 0, 0, axis=1), target, target_mask)


def logits_of(spec, params, batch):
    def forward(params, batch):
        model = spec.bind(params)
        memory, _ = model.encode(batch.source_BxS, batch.source_mask_BxS)
        return model.decode(memory, batch.source_mask_BxS, batch.previous_BxT)[0]

    return np.asarray(jax.jit(forward)(params, batch))


def generate(spec, params, batch, config, marks=None):
    def run(params, source, mask):
        model = spec.bind(params)
        memory, _ = model.encode(source, mask)
        step, cache = model.start_decoding(memory, mask, config.beams, config.max_length)
        return search(step, cache, len(mask), marks or Marks(0, END), config)

    return np.asarray(jax.jit(run)(params, batch.source_BxS, batch.source_mask_BxS))
