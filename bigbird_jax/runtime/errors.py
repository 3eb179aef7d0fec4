"""The errors that commands show as one plain message, with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a config, a file or an argument. The message names the cause and the mend."""


class TrainingDiverged(ArithmeticError):
    """The loss or its gradient is no longer finite."""


def suggest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest known name, or lists them all when none is near."""
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=cutoff)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."
