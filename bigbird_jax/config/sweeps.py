"""A sweep: each value of a field becomes the arm ARM@field=value."""

import dataclasses
from typing import Any

from bigbird_jax.config import fields
from bigbird_jax.config.arms import arm_config
from bigbird_jax.config.schema import RunConfig, StudyConfig
from bigbird_jax.config.systems import has_model, reads, reads_whole_article
from bigbird_jax.runtime.errors import UserError

OF_SPARSE_GRAPHS = ("block_size", "num_window", "num_global", "num_extra", "remainder")


def values_field(path: str) -> dataclasses.Field[Any]:
    """The setting at this path, as one that takes a tuple of its values."""
    single = fields.find(RunConfig, path)
    several = dataclasses.field(metadata=single.metadata)
    several.type = tuple[single.type, ...]  # type: ignore[name-defined]
    return several


def expand(study: StudyConfig) -> StudyConfig:
    """The study with an arm for each point. Fields vary one at a time, and not in combination.

    An arm that no swept field bears on stays as it is, as a control.
    """
    if not study.sweep:
        return study
    arms = []
    for arm in study.arms:
        config = arm_config(study, arm)
        # An arm whose name fixes a swept field is a point already.
        is_point = any(f"@{path}=" in arm for path in study.sweep)
        paths = [] if is_point else [path for path in study.sweep if _bears_on(path, config)]
        arms += [f"{arm}@{path}={x}" for path in paths for x in study.sweep[path]] or [arm]
    for path, values in study.sweep.items():
        if any("@" in str(value) for value in values):
            raise UserError(f"A value of sweep.{path} has an @, which the name of an arm cannot.")
        if not any(f"@{path}=" in arm for arm in arms):
            raise UserError(
                f"sweep.{path} would change none of the arms {', '.join(study.arms)}. Add an arm "
                "that reads the field, and whose name fixes no swept field."
            )
    study = fields.replace(study, "eval.split", study.sweep_split)
    return dataclasses.replace(study, arms=tuple(dict.fromkeys(arms)))


def _bears_on(path: str, config: RunConfig) -> bool:
    """False where every value would give the same run."""
    section, _, name = path.partition(".")
    if not reads(config.system, path):
        return False
    if path == "extract.method":
        # An extractive arm is its method.
        return has_model(config)
    if section != "attention":
        return path != "data.max_input_length" or not reads_whole_article(config)
    if name in ("rounds", "acquisition"):
        return config.attention.graph == "bayes"
    if name.startswith("aft_"):
        return config.attention.mixer == "aft"
    if name == "softmax_decoder":
        return config.attention.mixer != "softmax"
    if name == "num_extra" and config.attention.graph == "none":
        return False
    return name not in OF_SPARSE_GRAPHS or config.attention.graph != "dense"
