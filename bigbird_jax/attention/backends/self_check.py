"""A GPU kernel is trusted only once it has given the right numbers on the device at hand."""

import concurrent.futures
import warnings
from collections.abc import Callable

import numpy as np
from jax import Array

# Of the largest value. A 16-bit type's rounding stays under a fifth of it.
TOLERANCE = 0.05


def passes(warning: str, check: Callable[[], object]) -> bool:
    """Whether `check` raises nothing. If it does, this warns, and adds the reason."""
    # The caller may be tracing, and another thread is outside its trace.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        failure = thread.submit(check).exception()
    if failure is not None:
        warnings.warn(f"{warning}: {failure}", stacklevel=1)
    return failure is None


def require_close(got: Array, wanted: Array) -> float:
    """The largest error over the largest value. More than rounding explains is an error."""
    a, b = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    error = abs(a - b).max() / abs(b).max()
    # Written so that a NaN fails too.
    if not error <= TOLERANCE:
        raise ArithmeticError(f"it is {error:.0%} away from the reference")
    return float(error)
