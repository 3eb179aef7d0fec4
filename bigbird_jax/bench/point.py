"""One point of the `scaling` benchmark. Each runs in a process of its own, for its own peak."""

import contextlib
import ctypes
import re
import time
from pathlib import Path
from typing import Any

import jax

from bigbird_jax.bench import workload
from bigbird_jax.bench.race import Entry, sample, spread
from bigbird_jax.bench.settings import ScalingSettings
from bigbird_jax.runtime.timing import Clock


def attention(settings: ScalingSettings, arm: str, length: int) -> dict[str, Any]:
    """The time and the memory of one forward call, with T5's bias."""
    inputs = jax.block_until_ready(workload.make_inputs(settings, length))
    forward = workload.forward(arm, settings.block_size)
    program = jax.jit(lambda x: forward(x).output).lower(inputs).compile()
    entry, held = Entry(lambda: program(inputs)), sum(x.nbytes for x in jax.tree.leaves(inputs))
    # Python and the compiler hold more than a short input needs, which would flatten the slope.
    before = _restart_peak() if jax.default_backend() == "cpu" else None
    entry()
    plan: Any = program.memory_analysis()
    used = plan.temp_size_in_bytes + plan.output_size_in_bytes
    if before is not None:
        used = max(used, _status("VmHWM") - before)
    samples: list[float] = []
    end = time.perf_counter() + settings.milliseconds / 1e3
    while len(samples) < settings.repeats or time.perf_counter() < end:
        samples.append(sample(entry))
    return {
        "seconds": spread(samples),
        "memory_bytes": held + used,
        "path": workload.path(arm, settings, inputs),
    }


def encoder(settings: ScalingSettings, arm: str, length: int) -> dict[str, Any]:
    """One first call of the grid's encoder, and the peak of the whole process."""
    # Imported late, since the many points that need no model should start quickly.
    from bigbird_jax.bench import subject
    from bigbird_jax.models.conversion import stretch_positions
    from bigbird_jax.models.pretrained import find_pretrained

    pretrained = find_pretrained(settings.model)
    system = subject.system(pretrained, subject.config(settings, arm, length, 2))
    spec = system.spec
    # AFT's weights are not converted, which changes neither their shapes nor the work.
    params = stretch_positions(spec, pretrained.params())
    if params.keys() != spec.shapes.keys():
        params = {name: params.get(name, x) for name, x in jax.jit(spec.init)().items()}
    system.use(jax.device_put(params))
    reading = subject.reading(subject.paper(system))
    with system.clock.measure() as span:
        system.encode(reading).block_until_ready()
    return {"seconds": spread([span.seconds]), "path": system.attention_path(), **_peaks()}


def _peaks() -> dict[str, float]:
    return {name: x for name, x in Clock().costs().items() if name.startswith("peak")}


def _restart_peak() -> int | None:
    """Resident bytes, from which the peak now counts afresh. None except on Linux with glibc."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return _status("VmRSS")
    return None


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
