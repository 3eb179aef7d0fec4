"""The plug-ins that a config names, with their options.

A plug-in's options are the fields of a frozen dataclass: the plug-in itself, or its `Options`.
The plug-in that is named in the field X takes them from the field X_options.
"""

import dataclasses
import pkgutil
from collections.abc import Collection
from typing import Any

from bigbird_jax.config import fields
from bigbird_jax.config.schema import RunConfig
from bigbird_jax.runtime import plugins
from bigbird_jax.runtime.errors import UserError, suggest

# For each field that names a plug-in: its kind, and where the built-in ones are listed.
KINDS = {
    "system": ("system", "bigbird_jax.systems:SYSTEMS"),
    "mixer": ("mixer", "bigbird_jax.attention.mixers:MIXERS"),
    "graph": ("selector", "bigbird_jax.attention.selectors:SELECTORS"),
    "cross_graph": ("selector", "bigbird_jax.attention.selectors:SELECTORS"),
}


def find(section: Any, field: str) -> Any:
    """The function, class or instance that a field of this config section names."""
    kind, built_in = KINDS[field]
    name = getattr(section, field)
    is_absent = (kind, name) == ("selector", "dense")
    return None if is_absent else plugins.find(kind, name, pkgutil.resolve_name(built_in))


def configured(section: Any, field: str) -> Any:
    """The plug-in with its options set; or, if it keeps them in an `Options` class, those."""
    name, plug_in = getattr(section, field), find(section, field)
    holder = getattr(plug_in, "Options", plug_in)
    values = {
        meaning.option_of[1]: getattr(section, own)
        for own, meaning in fields.settings_of(section.__class__).items()
        if meaning.option_of and meaning.option_of[0] == name and "." not in own
    }
    known = _settings(holder)
    for option, value in getattr(section, f"{field}_options").items():
        values[option] = known[option].check(option, value) if option in known else value
    try:
        if isinstance(holder, type):
            return holder(**values)
        return dataclasses.replace(holder, **values) if values else holder
    except (TypeError, ValueError) as error:
        reason = str(error).rstrip(".")
        raise UserError(f"The {KINDS[field][0]} {name} refuses its options: {reason}.") from error


def users_own(config: RunConfig) -> list[str]:
    """The import paths of those of a run's system, mixer and selectors that are not built in."""
    attention = config.attention
    names = config.system, attention.mixer, attention.graph, attention.cross_graph
    return [name for name in names if plugins.is_import_path(name)]


def option_settings(config: RunConfig, path: str) -> dict[str, fields.Setting]:
    """The options of the plug-in that a path such as `attention.graph_options.hidden` is for."""
    plug_in = find(*_owner(config, path))
    return _settings(getattr(plug_in, "Options", plug_in))


def is_option(path: str) -> bool:
    """Whether a dotted name is that of a plug-in's option."""
    return "_options." in path


def has_option(config: RunConfig, path: str) -> bool:
    """Whether the run's plug-in has the option at this path."""
    return path.rpartition(".")[2] in option_settings(config, path)


def without_options_set_by(config: RunConfig, paths: Collection[str]) -> RunConfig:
    """The config less the options that these fields stand for, so that an arm's field wins.

    `attention.rounds`, for one, is another name for the option `rounds` of bayes.
    """
    named = {fields.find(RunConfig, path).option_of for path in paths}
    for field in ("mixer", "graph"):
        name, options = (getattr(config.attention, x) for x in (field, f"{field}_options"))
        kept = {option: x for option, x in options.items() if (name, option) not in named}
        config = fields.replace(config, f"attention.{field}_options", kept)
    return config


def with_checked_options(config: RunConfig, required: Collection[str]) -> RunConfig:
    """The config with each option in its plug-in's own type.

    A study's options are meant for some of its arms, so one that the plug-in lacks is dropped,
    unless its path is `required`.
    """
    given = {path: x for path, x in fields.flatten(config).items() if is_option(path)}
    for path in given:
        config = fields.replace(config, path.rpartition(".")[0], {})
    for path, value in given.items():
        known, option = option_settings(config, path), path.rpartition(".")[2]
        if option in known:
            config = fields.replace(config, path, known[option].check(path, value))
        elif path in required:
            section, field = _owner(config, path)
            hint = suggest(option, known) if known else "It has none."
            raise UserError(
                f"{path}: the {KINDS[field][0]} {getattr(section, field)} has no option "
                f"{option!r}. {hint}"
            )
    return config


def _settings(holder: Any) -> dict[str, fields.Setting]:
    if not dataclasses.is_dataclass(holder):
        return {}
    return fields.settings_of(holder if isinstance(holder, type) else type(holder))


def _owner(config: RunConfig, path: str) -> tuple[Any, str]:
    """The section and the field that name the plug-in of an option."""
    section, _, field = path.partition("_options.")[0].rpartition(".")
    return getattr(config, section) if section else config, field
