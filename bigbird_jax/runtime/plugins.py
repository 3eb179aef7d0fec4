"""Finding a plug-in by its name: a built-in's, or `module:attribute` for a user's own."""

import importlib
import pkgutil
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bigbird_jax.runtime.errors import UserError, suggest


def find(kind: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """The function or class with this name. `built_in` may hold import paths in their place."""
    found = built_in.get(name, name)
    if not isinstance(found, str):
        return found
    if not is_import_path(found):
        raise UserError(
            f"There is no {kind} named {name!r}. {suggest(name, built_in)} "
            "Name one of your own as module:function or module:Class."
        )
    try:
        found = pkgutil.resolve_name(found)
    except Exception as error:
        raise UserError(
            f"Cannot import the {kind} {name!r}: {describe_error(error)}. Give module:name, where "
            "the module lies beside the config, in the current folder or on PYTHONPATH."
        ) from error
    if not callable(found):
        raise UserError(
            f"The {kind} {name!r} is not a function or a class. Name it as module:function."
        )
    return found


def is_import_path(name: str) -> bool:
    """Whether the name is that of a user's own plug-in, and not of a built-in one."""
    return "." in name or ":" in name


def folder_of(import_path: str) -> str:
    """The entry of `sys.path` through which a plug-in is imported."""
    name, colon, _ = import_path.partition(":")
    module = importlib.import_module(name if colon else name.rpartition(".")[0])
    file = Path(module.__file__ or "").resolve()
    return str(file.parents[module.__name__.count(".") + (file.stem == "__init__")])


def name_of(plug_in: Any) -> str:
    """`module:name` of a function, a class or an instance's class, for messages."""
    named = plug_in if hasattr(plug_in, "__qualname__") else type(plug_in)
    return f"{named.__module__}:{named.__qualname__}"


def describe_error(error: BaseException) -> str:
    """An exception in one line, with the last place in a user's own file that it passed."""
    places = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if _is_users(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)
    ]
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}{places[-1] if places else ''}"


def _is_users(module: str, file: str) -> bool:
    return not module.startswith("bigbird_jax") and "/lib/python" not in file and file[0] != "<"
