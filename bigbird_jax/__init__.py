"""Attention research on long-document summarization: BigBird, Bayesian block selection and AFT."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from bigbird_jax._moved import MovedModules

if TYPE_CHECKING:
    from bigbird_jax.study.grid import run_grid
    from bigbird_jax.systems.base import System
    from bigbird_jax.systems.summarizer import Summarizer

__version__ = "0.1.0"
__all__ = ["Summarizer", "System", "run_grid"]

_HOMES = {
    "Summarizer": "bigbird_jax.systems.summarizer",
    "System": "bigbird_jax.systems.base",
    "run_grid": "bigbird_jax.study.grid",
}

sys.meta_path.insert(0, MovedModules())


def __getattr__(name: str) -> Any:
    """Imports on first use, so that --help and a mistyped flag need not wait for JAX."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
