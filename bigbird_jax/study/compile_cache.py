"""JAX's persistent compilation cache, in a form that is safe in a shared work folder."""

import hashlib
import platform
import re
from pathlib import Path

import jax

from bigbird_jax.study.run_folder import RunFolder


def enable(folder: RunFolder) -> None:
    """Keeps this process's programs for the run's next. Call it before anything is compiled.

    Each run has its own cache. JAX writes entries in place, so only the run's lock keeps two
    writers apart, and no arm's `compile_seconds` then depends on the arms that ran before it.
    """
    run = folder.path.relative_to(folder.workdir)
    path = folder.workdir / "cache" / "programs" / run / _instruction_set()
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _instruction_set() -> str:
    """A program for one CPU may hold instructions that the next host's lacks."""
    info = Path("/proc/cpuinfo")
    first = info.read_text().partition("\n\n")[0] if info.exists() else platform.node()
    features = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", first, re.MULTILINE)
    return hashlib.sha256(repr((platform.machine(), features or first)).encode()).hexdigest()[:12]
