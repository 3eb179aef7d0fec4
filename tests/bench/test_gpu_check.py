"""The commands for whoever has a GPU, rehearsed on a CPU with only JAX's own stack installed."""

import importlib.metadata
import json
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import jax
import pytest
from packaging.requirements import Requirement

from bigbird_jax.bench import gpu, gpu_parts, process
from bigbird_jax.bench.settings import GpuSettings
from bigbird_jax.runtime.errors import UserError
from experiments import bench

ROOT = Path(__file__).parents[2]


def with_requirements(names):
    found = {}
    while names:
        package = importlib.metadata.distribution(names.pop())
        if package.name not in found:
            found[package.name] = package
            needs = map(Requirement, package.requires or ())
            names += [x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""})]
    return found.values()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a command where `python` has JAX, Flax and Optax, and only what they require."""
    folder = tmp_path_factory.mktemp("image")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for package in with_requirements(["jax", "flax", "optax"]):
        for name in {x.parts[0] for x in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
    for name in ("ml_collections", "rouge_score", "tensorflow_datasets", "aclsum", "statsmodels"):
        assert not (site / name).exists()
    variables = {
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "PYTHONPATH": "",
        "PYTHON": "python",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        # Each part checks the kernel first, and only one need compile that check.
        "JAX_COMPILATION_CACHE_DIR": str(folder / "programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return lambda command: subprocess.run(
        command.split(), cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )


@pytest.mark.slow
def test_the_whole_check_runs_under_the_emulator(run, tmp_path):
    sizes = "--heads 1 --length 330 --lengths 320 --repeats 1 --check-types bfloat16"
    path = tmp_path / "results.json"
    done = run(f"launch/gpu_check.sh --rehearse {sizes} --cases bayes+bias --output {path}")
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(path.read_text())
    (agreement,), (training,) = results["agreement"], results["training"]
    assert agreement["path"] == training["path"] == "cuda"
    assert [0 < x < 0.02 for x in agreement["errors"].values()] == [True] * 5
    assert training["losses"][-1] < training["losses"][0]
    assert [x["value"] > 0 for x in results["ratios"]] == [True] * 4
    assert results["environment"]["versions"]["rouge-score"] is None
    assert gpu.EMULATED in results["notes"]


@pytest.mark.slow
def test_the_attention_benchmark_needs_only_jaxs_own_stack(run):
    sizes = "--block-size 4 --heads 1 --head-dim 8 --long-length 8 --repeats 1"
    done = run(f"python -m experiments.bench attention --only long {sizes}")
    assert done.returncode == 0, done.stderr
    assert "bayes over bigbird" in done.stdout


@pytest.mark.parametrize(
    ("part", "error", "status"),
    [
        ("speed", process.BenchmarkFailed("it died"), 1),
        ("training", process.OutOfTime("it is late"), 1),
        ("flex", process.BenchmarkFailed("it differs"), 1),
        ("flex", process.OutOfTime("it is late"), 0),
    ],
)
def test_a_part_that_fails_is_recorded_and_the_rest_run(part, error, status, tmp_path, monkeypatch):
    ran = []

    def call(function, *arguments, timeout=None):
        ran.append(function.partition(":")[2])
        if ran[-1] == part:
            raise error
        return {"versions": {}} if ran[-1] == "describe" else {}

    monkeypatch.setattr(process, "call", call)
    monkeypatch.setattr(gpu.importlib.util, "find_spec", lambda name: name)
    monkeypatch.setenv("BIGBIRD_JAX_CUDA", "")
    path = tmp_path / "results.json"
    assert bench.main(["gpu", "--lengths", "1024", "--json", "--output", str(path)]) == status
    assert ran == ["agreement", "speed", "training", "flex", "describe"]
    (line,) = json.loads(path.read_text())["failed" if status else "not_run"]
    assert line.startswith(part)


def test_a_process_is_stopped_at_its_time_limit():
    with pytest.raises(process.OutOfTime):
        process.call("time:sleep", 60, timeout=0.2)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine with no GPU")
def test_with_no_gpu_it_is_refused_unless_it_is_a_rehearsal():
    with pytest.raises(UserError, match="--rehearse"):
        gpu_parts.agreement(GpuSettings())
