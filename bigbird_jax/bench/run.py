"""A benchmark's results, with all that they depend on."""

import dataclasses
import importlib.metadata
from typing import Any

from bigbird_jax.bench import gpu, process
from bigbird_jax.bench.settings import GpuSettings, ScalingSettings, Settings

FORMAT_VERSION = 2
PEER_PACKAGES = ("torch", "transformers", "ctranslate2")


def run_benchmark(name: str, settings: Settings) -> dict[str, Any]:
    """All measuring is done in fresh processes, so this one never claims a device."""
    if isinstance(settings, ScalingSettings):
        # Imported late, since they bring in JAX.
        from bigbird_jax.bench import plot, scaling

        plot.check_path(settings.plot)
        results = scaling.run(settings)
        plot.draw(results["points"], settings.plot)
    elif isinstance(settings, GpuSettings):
        results = gpu.run(settings)
    else:
        results = process.call(f"bigbird_jax.bench.{name}:run", settings)
    here = process.call("bigbird_jax.study.environment:describe")
    for package in PEER_PACKAGES:
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        here["versions"][package] = found and found.version
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": name,
        "settings": dataclasses.asdict(settings),
        "environment": here | {"variables": process.environment()},
        **results,
    }
