"""A sweep: each value of a field becomes the arm ARM@field=value."""

import dataclasses

from bigbird_jax.config import fields, plugins
from bigbird_jax.config.arms import arm_config
from bigbird_jax.config.schema import RunConfig, StudyConfig
from bigbird_jax.config.systems import has_model, reads
from bigbird_jax.runtime.errors import UserError


def values_setting(path: str) -> fields.Setting:
    """The setting at this path, as one that takes a tuple of its values."""
    single = fields.find(RunConfig, path)
    return dataclasses.replace(single, type=tuple[single.type, ...], default=None)  # type: ignore[name-defined]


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
    meaning = fields.find(RunConfig, path)
    if not reads(config, path):
        return False
    if plugins.is_option(path):
        return plugins.has_option(config, path)
    if meaning.option_of:
        return meaning.option_of[0] in (config.attention.mixer, config.attention.graph)
    if path == "extract.method":
        # An extractive arm is its method.
        return has_model(config)
    return meaning.matters_if is None or meaning.matters_if(config)
