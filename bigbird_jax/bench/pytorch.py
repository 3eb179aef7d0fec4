"""PyTorch on the device and the cores that JAX uses. Only a peer's own code imports this."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch

from bigbird_jax.bench.race import Entry
from bigbird_jax.study.environment import describe


@functools.cache
def device() -> torch.device:
    """Sets PyTorch up to match JAX, and returns the device."""
    here = describe()
    torch.set_num_threads(here["cores"])
    if here["backend"] == "cpu":
        return torch.device("cpu")
    if here["backend"] != "gpu" or not torch.cuda.is_available():
        raise RuntimeError(f"this PyTorch cannot use the {here['backend']}")
    # JAX's float32 products use TensorFloat-32 on a GPU, so PyTorch's may too.
    torch.set_float32_matmul_precision("high")
    return torch.device("cuda")


def entry(start: Callable[[], Any]) -> Entry:
    """An entry that waits for PyTorch's device."""

    def wait(result: Any) -> Any:
        if jax.default_backend() == "gpu":
            torch.cuda.synchronize()
        return result

    return Entry(start, wait)
