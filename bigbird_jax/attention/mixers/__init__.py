"""Mixers: how a group of queries combines the keys and values that it is connected to."""

from bigbird_jax.attention.mixers.aft_blocks import AFT_BIAS_LIMIT, exp_bias
from bigbird_jax.attention.mixers.attention_free import AttentionFree, aft
from bigbird_jax.attention.mixers.base import BlockMixer, Mixer, block_mixer
from bigbird_jax.attention.mixers.dot_product import softmax
from bigbird_jax.attention.partial import EMPTY, Partial, Weight, merge, merge_along, stable_exp

MIXERS: dict[str, Mixer] = {"softmax": softmax, "aft": aft}

__all__ = [
    "AFT_BIAS_LIMIT",
    "EMPTY",
    "MIXERS",
    "AttentionFree",
    "BlockMixer",
    "Mixer",
    "Partial",
    "Weight",
    "aft",
    "block_mixer",
    "exp_bias",
    "merge",
    "merge_along",
    "softmax",
    "stable_exp",
]
