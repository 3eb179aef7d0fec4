"""Two new arms, at the smoke test's size.

python -m experiments.grid --config examples/my_study.py
"""

from ml_collections import ConfigDict

from bigbird_jax.config import shipped_config


def get_config() -> ConfigDict:
    """The study."""
    config = shipped_config("smoke")
    config.overrides.pooled = {"attention": {"graph": "my_attention:pooled"}}
    config.overrides.softplus = {"attention": {"mixer": "my_attention:softplus", "graph": "random"}}
    config.arms = ("pooled", "softplus")
    return config
