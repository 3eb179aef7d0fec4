import os
import time

import jax.numpy as jnp
import numpy as np

from bigbird_jax.attention import BlockPattern
from bigbird_jax.runtime import files, steal
from bigbird_jax.runtime.timing import Clock
from bigbird_jax.study.environment import cpu_name, describe, device_notes
from bigbird_jax.systems.graph_image import FIXED, PICKED, UNSEEN, graph_image


def test_compilation_is_counted_once_for_each_shape_and_in_no_span(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def slow_to_compile(x):
        now[0] += 100
        return 2 * x

    clock = Clock()
    double = clock.compiled(slow_to_compile)
    with clock.measure() as span:
        for size in (2, 2, 3):
            assert double(jnp.ones(size)).sum() == 2 * size
            now[0] += 1
    assert (span.seconds, clock.costs()["compile_seconds"]) == (3, 200)


def test_a_clock_holds_the_turn_while_it_measures_and_not_while_it_compiles(tmp_path):
    clock, free = Clock(turns=tmp_path / "turns"), []

    def look(x=None):
        with files.locked(tmp_path / "turns", wait=False) as lock:
            free.append(lock is not None)
        return x

    with clock.measure():
        with clock.measure():
            look()
        clock.compiled(look)(jnp.ones(1))
        look()
    look()
    assert free == [False, True, False, True]


def test_stolen_time_is_counted_on_own_cores_while_measuring_and_across_a_resume(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(steal, "STAT", tmp_path / "stat")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1}, raising=False)
    assert steal.ticks() == {"stolen_ticks": 0, "wanted_ticks": 0}
    counts = np.zeros(10, int)

    def spend(worked=0, stolen=0):
        counts[[0, 3, 7]] += worked, 500, stolen
        rows = {"cpu": 9 * counts, "cpu0": counts[::-1], "cpu1": counts}
        steal.STAT.write_text("\n".join(" ".join([k, *map(str, x)]) for k, x in rows.items()))

    spend(stolen=9000)
    clock = Clock()
    with clock.measure():
        with clock.measure():
            spend(2000, 1000)
        clock.compiled(lambda x: spend(stolen=9000) or x)(jnp.ones(1))
    spend(stolen=9000)
    assert steal.share(clock.costs()) is None
    resumed = Clock()
    resumed.resume(clock.costs())
    resumed.resume(clock.seconds)
    with resumed.measure():
        spend(4000, 1000)
    assert steal.share(resumed.costs()) == 0.25


def test_an_idle_gpu_gets_a_warning(tmp_path, monkeypatch):
    on_cpu = describe() | {"backend": "cpu"}
    monkeypatch.setenv("PATH", str(tmp_path))
    assert len(device_notes(on_cpu)) == 1
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Some Card (UUID: GPU-1)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert "sits idle (Some Card)" in device_notes(on_cpu)[1]
    assert len(device_notes(on_cpu | {"backend": "gpu", "device_count": 1})) == 1
    assert "3 of 4 sit idle" in device_notes(on_cpu | {"backend": "gpu", "device_count": 4}, 1)[1]


def test_the_graph_image_tells_picks_from_fixed_blocks():
    extra = np.full((1, 10, 1), -1)
    extra[0, 2] = 5
    row = graph_image(BlockPattern(4, 3, 2, 1), 30, extra)[4 + 2 * 24, 4:-4:24]
    assert list(map(tuple, row)) == [*[FIXED] * 4, UNSEEN, PICKED, UNSEEN, FIXED]


def test_generations_of_cpu_that_share_a_name_are_told_apart(tmp_path):
    def named(text):
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{text}\n\nprocessor\t: 1\n{text}\n")
        return cpu_name(tmp_path / "cpuinfo")

    x86 = "cpu family\t: {}\nmodel\t\t: 1\nmodel name\t: AMD EPYC\npower management:"
    assert named(x86.format(25)) == "AMD EPYC (family 25, model 1)"
    assert named(x86.format(26)) == "AMD EPYC (family 26, model 1)"
    arm = named("CPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0c")
    assert arm.endswith(" (implementer 0x41, part 0xd0c)")
    assert describe()["cpu"] == cpu_name()
