"""A linear-time mixer beside full softmax attention, at the smoke test's size.

python -m experiments.grid --config examples/linear_study.py
"""

from ml_collections import ConfigDict

from bigbird_jax.config import shipped_config


def get_config() -> ConfigDict:
    """The study."""
    config = shipped_config("smoke")
    config.overrides.linear = {
        "attention": {"mixer": "linear_mixer:LinearAttention", "graph": "dense"}
    }
    config.arms = ("linear", "full")
    return config
