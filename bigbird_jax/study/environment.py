"""What a result depends on besides its config: versions, commit and hardware."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bigbird_jax import __version__

PACKAGES = (
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "numpy",
    "tokenizers",
    "rouge-score",
)
# What /proc/cpuinfo calls a design's numbers, on x86 and on Arm.
CPU_NUMBERS = {
    "cpu family": "family",
    "model": "model",
    "CPU implementer": "implementer",
    "CPU part": "part",
}
# Each type, and an error that only it and coarser types exceed when rounding numbers from 1 to 2.
# bfloat16_3x is a TPU's "high" precision: each input as the sum of two bfloat16 numbers.
ROUNDING = (("bfloat16", 2**-9), ("tensorfloat32", 2**-13), ("bfloat16_3x", 2**-20))


def describe(device_count: int | None = None) -> dict[str, Any]:
    """This process's environment. It starts JAX's backend, which claims any accelerator.

    The devices are counted over all processes: those that a run trains on, or else all there are.
    """
    device = jax.local_devices()[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "versions": {
            "bigbird-jax": __version__,
            "python": platform.python_version(),
            **{name: version_of(name) for name in PACKAGES},
        },
        **_commit(),
        "system": platform.platform(),
        "cpu": cpu_name(),
        "cores": cores,
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "backend": device.platform,
        "device": device.device_kind,
        "device_count": device_count or jax.device_count(),
        "process_count": jax.process_count(),
        "float32_products": float32_products(),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    }


def version_of(package: str) -> str | None:
    """None if it is not installed, as most are not where only attention is benchmarked."""
    found = next(iter(importlib.metadata.distributions(name=package)), None)
    return None if found is None else found.version


def float32_products() -> str:
    """The type to which the default device really rounds the inputs of a float32 matrix product.

    Unless JAX is told otherwise, that is TF32 on a recent GPU and bfloat16 on a TPU. It is measured
    here, since it also depends on the card, the driver's variables and XLA's flags.
    """
    x = np.random.default_rng(0).uniform(1, 2, (512, 512)).astype(np.float32)
    product = np.asarray(jnp.matmul(x, np.eye(len(x), dtype=np.float32)))
    error = abs(product - x).max()
    return next((name for name, least in ROUNDING if error > least), "float32")


def cpu_name(info: Path = Path("/proc/cpuinfo")) -> str:
    """With its generation, since a virtual machine may call any of several just "AMD EPYC"."""
    if not info.exists():
        return _output("sysctl", "-n", "machdep.cpu.brand_string") or platform.processor()
    first = info.read_text().partition("\n\n")[0]
    facts = dict(re.findall(r"^(.*?)[ \t]*: (.*)", first, re.MULTILINE))
    name = facts.get("model name") or platform.machine()
    numbers = [f"{word} {facts[key]}" for key, word in CPU_NUMBERS.items() if key in facts]
    return f"{name} ({', '.join(numbers)})" if numbers else name


def hardware(environment: dict[str, Any]) -> str:
    """All in an environment that its timings depend on, besides software, as one line."""
    return (
        "{device_count} x {device} in {process_count} process(es), on {cores} cores of {cpu}"
    ).format_map({"process_count": 1} | environment)


def device_notes(environment: dict[str, Any], used: int | None = None) -> list[str]:
    """The devices, and a warning for each kind left idle. Training takes `used` of them."""
    backend, count = environment["backend"], environment["device_count"]
    cores = "1 core" if environment["cores"] == 1 else f"{environment['cores']} cores"
    name = f"{environment['cpu']}, {cores}"
    notes = [f"Device: {backend} ({name if backend == 'cpu' else environment['device']})"]
    if count > 1:
        notes[0] += f" x {count}"
    if backend == "cpu" and (gpu := _nvidia_gpu()):
        notes.append(
            f"Warning: this machine has a GPU that sits idle ({gpu}). Install JAX's CUDA build: "
            "pip install 'jax[cuda12]', and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        )
    if used is not None and used < count:
        notes.append(
            f"Warning: a run trains on {used}, so {count - used} of {count} sit idle. Each needs "
            "a document: see train.batch_size, train.accumulate and parallel.devices."
        )
    return notes


def _commit() -> dict[str, Any]:
    root = Path(__file__).resolve().parents[2]
    # Only a checkout's own repository counts, not one that happens to hold a virtual environment.
    if (root / ".git").exists() and (
        commit := _output("git", "-C", str(root), "rev-parse", "HEAD")
    ):
        changes = _output("git", "-C", str(root), "status", "--porcelain")
        return {"commit": commit, "uncommitted_changes": bool(changes)}
    installed = next(iter(importlib.metadata.distributions(name="bigbird-jax")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    return {"commit": origin.get("vcs_info", {}).get("commit_id"), "uncommitted_changes": None}


def _nvidia_gpu() -> str:
    found = re.search(r"^GPU \d+: ([^(\n]*)", _output("nvidia-smi", "-L"), re.MULTILINE)
    return found[1].strip() if found else ""


def _output(*command: str) -> str:
    if shutil.which(command[0]) is None:
        return ""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout.strip() if result.returncode == 0 else ""
