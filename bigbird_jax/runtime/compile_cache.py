"""JAX's persistent compilation cache, made safe for a folder that several hosts share."""

import hashlib
import platform
import re
from pathlib import Path

import jax


def enable(folder: Path, most_bytes: int = -1) -> None:
    """Keeps this process's programs for the next. Call it before anything is compiled.

    JAX writes entries in place. With a limit on their size it takes a lock to do so, and without
    one the caller must keep other writers away.
    """
    jax.config.update("jax_compilation_cache_dir", str(folder / _instruction_set()))
    jax.config.update("jax_compilation_cache_max_size", most_bytes)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _instruction_set() -> str:
    """A program for one CPU may hold instructions that the next host's lacks."""
    info = Path("/proc/cpuinfo")
    first = info.read_text().partition("\n\n")[0] if info.exists() else platform.node()
    features = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", first, re.MULTILINE)
    return hashlib.sha256(repr((platform.machine(), features or first)).encode()).hexdigest()[:12]
