"""What a run's system reads of its config. Each system says so itself, on its class."""

import inspect
from typing import Any, NamedTuple

from bigbird_jax.config import fields, plugins
from bigbird_jax.config.schema import RunConfig
from bigbird_jax.runtime.errors import UserError

UPPER_BOUND = "upper bound"


class Traits(NamedTuple):
    """What a reader of a run needs to know of its system. run.json holds it, under `traits`."""

    has_model: bool
    is_upper_bound: bool
    unread: list[str]
    """The settings that cannot change what the system does."""


def system_class(config: RunConfig) -> Any:
    """The subclass of `System` that the config names."""
    found = plugins.find(config, "system")
    if not isinstance(found, type) or not hasattr(found, "READS") or inspect.isabstract(found):
        raise UserError(
            f"The system {config.system} must be a subclass of bigbird_jax.System, with a method "
            "summarize(article)."
        )
    return found


def reads(config: RunConfig, name: str) -> bool:
    """Whether the setting with this dotted name can change what the run's system does.

    Any other name, such as that of an input's fingerprint, counts as read.
    """
    meaning = fields.look_up(RunConfig, name)
    return meaning is None or meaning.read_by_all or system_class(config).reads(config, name)


def has_model(config: RunConfig) -> bool:
    """Whether the system has weights to train."""
    return bool(system_class(config).HAS_MODEL)


def ranking_of(config: RunConfig) -> str:
    """How the run ranks an article's text before its system reads it."""
    return config.extract.method if reads(config, "extract.method") else "identity"


def is_upper_bound(config: RunConfig) -> bool:
    """Whether the system sees the reference of what it summarizes."""
    return ranking_of(config) == "oracle"


def hit_limit(config: RunConfig, output_tokens: int) -> bool | None:
    """Whether `decode.max_length` ended a summary of this length. None where there is no limit."""
    if not has_model(config) or not reads(config, "decode.max_length"):
        return None
    # A forced end token takes the last place.
    return output_tokens >= config.decode.max_length - config.decode.force_end


def stored_traits(record: dict[str, Any]) -> Traits:
    """The traits in a run.json. One that was written without them is of a built-in system."""
    if "traits" in record:
        return Traits(**record["traits"])
    return traits(fields.changed(RunConfig(), record["config"]))


def traits(config: RunConfig) -> Traits:
    """The traits of the config's system."""
    unread = [name for name in fields.flatten(config) if not reads(config, name)]
    return Traits(has_model(config), is_upper_bound(config), unread)
