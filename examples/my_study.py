"""Two new arms, at the smoke test's size.

python -m experiments.grid --config examples/my_study.py
"""

from ml_collections import ConfigDict

from configs import smoke


def get_config() -> ConfigDict:
    """The study."""
    config = smoke.get_config()
    config.overrides.pooled = {"attention": {"graph": "my_attention:pooled"}}
    config.overrides.softplus = {"attention": {"mixer": "my_attention:softplus", "graph": "random"}}
    config.arms = ("pooled", "softplus")
    return config
