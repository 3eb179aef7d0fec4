"""The one description of a study: the defaults, their checks, and the dataclasses they become."""

from bigbird_jax.config.arms import ARMS, arm_config
from bigbird_jax.config.fields import setting
from bigbird_jax.config.loading import (
    build_config,
    default_config,
    find_config,
    load_config,
    shipped_config,
)
from bigbird_jax.config.schema import (
    Architecture,
    AttentionConfig,
    DataConfig,
    DecodeConfig,
    RunConfig,
    StudyConfig,
    TrainConfig,
)

__all__ = [
    "ARMS",
    "Architecture",
    "AttentionConfig",
    "DataConfig",
    "DecodeConfig",
    "RunConfig",
    "StudyConfig",
    "TrainConfig",
    "arm_config",
    "build_config",
    "default_config",
    "find_config",
    "load_config",
    "setting",
    "shipped_config",
]
