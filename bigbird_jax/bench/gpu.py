"""The `gpu` benchmark: its parts in turn, each in a process of its own, within a time limit.

A fault on a GPU ends its process, so a part that fails is recorded and the others still run.
"""

import importlib.util
import os
import time
from typing import Any

from bigbird_jax.bench import process
from bigbird_jax.bench.settings import GpuSettings

NOTES = [
    "kernel is bigbird with its blocks already picked, as flex gets them. bigbird+bias picks them "
    "too, and has T5's bias. flash is jax.nn.dot_product_attention through cuDNN, with no mask.",
    "The targets, forward and backward: kernel is ahead of flash from 4,096 tokens, 4 times as "
    "fast at 16,384, and no slower than flex.",
]
EMULATED = "This was a rehearsal on a CPU, under the emulator. Its times say nothing about a GPU."


def run(settings: GpuSettings) -> dict[str, Any]:
    """What the parts found, and which of them failed or did not run."""
    os.environ["BIGBIRD_JAX_CUDA"] = "emulator" if settings.rehearse else "device"
    if settings.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    end = time.monotonic() + settings.seconds
    results: dict[str, Any] = {
        key: [] for key in ("agreement", "tables", "ratios", "training", "failed", "not_run")
    }

    def run_part(name: str, *arguments: Any, optional: bool = False) -> None:
        label, left = " ".join(map(str, (name, *arguments))), end - time.monotonic()
        function = f"bigbird_jax.bench.gpu_parts:{name}"
        try:
            found = process.call(function, settings, *arguments, timeout=left)
        except process.BenchmarkFailed as error:
            is_late = optional and isinstance(error, process.OutOfTime)
            found = {"not_run" if is_late else "failed": [f"{label}: {error}"]}
        for key, rows in found.items():
            results[key] += rows

    for name in ("agreement", "speed", "training"):
        run_part(name)
    # FlexAttention comes last, since it tunes itself anew for each length.
    if importlib.util.find_spec("torch") is None:
        results["not_run"].append("flex: torch is not installed.")
    else:
        for length in settings.lengths:
            run_part("flex", length, optional=True)
    return results | {"notes": [EMULATED, *NOTES] if settings.rehearse else NOTES}
