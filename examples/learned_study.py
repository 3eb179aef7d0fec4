"""A learned selector beside the fixed one that it starts as, at the smoke test's size.

python -m experiments.grid --config examples/learned_study.py
"""

from ml_collections import ConfigDict

from bigbird_jax.config import shipped_config


def get_config() -> ConfigDict:
    """The study."""
    config = shipped_config("smoke")
    config.overrides.gate = {
        "attention": {"graph": "learned_gate:Gate", "graph_options": {"rank": 8}}
    }
    config.arms = ("gate", "pooled")
    return config
