"""How a config field is declared, and how a value for it is checked."""

import ast
import dataclasses
import functools
import math
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from bigbird_jax.runtime.errors import UserError, suggest

T = TypeVar("T")

KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}


def setting(
    default: T,
    help: str,
    *,
    choices: Sequence[str] = (),
    at_least: float = -math.inf,
    above: float = -math.inf,
    below: float = math.inf,
    kw_only: bool = False,
) -> T:
    """A dataclass field with its help text and the values that it may take.

    A field that is added before released ones is `kw_only`, so that they keep their positions.
    """
    rules = {"choices": choices, "at_least": at_least, "above": above, "below": below}
    return dataclasses.field(default=default, metadata={"help": help, **rules}, kw_only=kw_only)


def settings_of(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Each setting of a config class, nested ones too, under its dotted name."""
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from settings_of(field.type, f"{prefix}{field.name}.")
        elif "help" in field.metadata:
            yield prefix + field.name, field


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dictionaries as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def replace(section: T, name: str, value: Any) -> T:
    """A copy of a frozen config with another value under a dotted name."""
    first, _, rest = name.partition(".")
    value = replace(getattr(section, first), rest, value) if rest else value
    return dataclasses.replace(typing.cast(Any, section), **{first: value})


@functools.cache
def find(section: type, name: str) -> dataclasses.Field[Any]:
    """The setting with this dotted name."""
    known = dict(settings_of(section))
    if name in known:
        return known[name]
    elsewhere = [other for other in known if other.split(".")[-1] == name.split(".")[-1]]
    hint = f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else ""
    raise UserError(f"There is no config field {name}. {hint or suggest(name, known, cutoff=0)}")


def parse(field: dataclasses.Field[Any], text: str) -> Any:
    """The value that a flag's text stands for. Text that fits no value is left to `check`."""
    if typing.get_origin(field.type) is not tuple:
        return _parse_one(field.type, text)
    items = [item.strip().strip("'\"") for item in text.strip().strip("()[]").split(",")]
    return tuple(_parse_one(typing.get_args(field.type)[0], item) for item in items if item)


def check(name: str, field: dataclasses.Field[Any], value: Any) -> Any:
    """The value in the field's own type, if the field may take it."""
    if isinstance(value, str) and value == field.default:
        # An empty default means unset, and is none of the field's choices.
        return value
    if typing.get_origin(field.type) is not tuple:
        return _check_one(name, field.type, field.metadata, value)
    if not isinstance(value, tuple | list) or not value:
        raise UserError(f"{name} must be a tuple of one or more, not {value!r}.")
    kind = typing.get_args(field.type)[0]
    items = tuple(_check_one(f"Each of {name}", kind, field.metadata, item) for item in value)
    if len(set(items)) < len(items):
        raise UserError(f"{name} lists the same thing twice: {items}.")
    return items


def _parse_one(kind: Any, text: str) -> Any:
    if kind is str:
        return text
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _check_one(name: str, kind: Any, rules: Mapping[str, Any], value: Any) -> Any:
    if kind is float and type(value) is int:
        value = float(value)
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind or (kind is float and not math.isfinite(value)):
        raise UserError(f"{name} must be {KINDS[kind]}, not {value!r}.")
    if rules["choices"] and value not in rules["choices"]:
        raise UserError(f"{name} cannot be {value!r}. {suggest(value, rules['choices'])}")
    if kind in (int, float):
        for rule, holds in (
            ("at_least", value >= rules["at_least"]),
            ("above", value > rules["above"]),
            ("below", value < rules["below"]),
        ):
            if not holds:
                words = rule.replace("_", " ")
                raise UserError(f"{name} must be {words} {rules[rule]}, not {value}.")
    return value
