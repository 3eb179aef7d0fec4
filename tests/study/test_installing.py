import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_wheel_has_one_top_level_name_and_runs_outside_the_checkout(tmp_path):
    junk = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__", "*.so")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=junk)
    build = "import setuptools.build_meta as b, sys; b.build_wheel(sys.argv[1])"
    # Unoptimised, the kernels compile in half the time.
    quick = os.environ | {"CXX": """sh -c 'c++ "$@" -O0' c++"""}
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, env=quick, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {n.split("/")[0] for n in wheel.namelist() if "dist-info" not in n} == {
            "bigbird_jax"
        }
        wheel.extractall(tmp_path / "site")
    # With no compiler and an empty cache, the kernels can only be the wheel's own.
    away = {"PYTHONPATH": str(tmp_path / "site"), "CXX": "false", "XDG_CACHE_HOME": str(tmp_path)}
    ask = "from bigbird_jax.attention.api import *; print(attention_path('float32', 8))"
    path = subprocess.check_output([sys.executable, "-c", ask], cwd=tmp_path, env=os.environ | away)
    assert path == b"native\n"
    gpu = tmp_path / "site/bigbird_jax/attention/backends/gpu"
    for needed in ("launcher-*.so", "csrc/attention.cu", "csrc/emulator/emulator.cc"):
        assert list(gpu.glob(needed))
    start = "import bigbird_jax.cli as cli; assert '/site/' in cli.__file__; cli.main()"
    process = subprocess.run(
        [sys.executable, "-c", start, "grid", "--config", "smoke", "--config.arms=lead"],
        cwd=tmp_path,
        env=os.environ | away,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "runs/smoke/lead/seed_0/predictions.jsonl").exists()
    assert (tmp_path / "runs/smoke/report.html").exists()


@pytest.mark.parametrize("has_gpu", [False, True])
def test_the_launch_script_installs_once_picks_the_build_and_passes_arguments(tmp_path, has_gpu):
    (tmp_path / "bin").mkdir()
    stand_ins = {
        "python": f'printf "%s|" "$@" >> {tmp_path}/calls; echo >> {tmp_path}/calls',
        "nvidia-smi": "echo 'GPU 0: Some Card'" if has_gpu else "exit 9",
    }
    for name, script in stand_ins.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "bin" / name).chmod(0o755)
    variables = {"VENV": str(tmp_path), "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    for _ in range(2):
        subprocess.run([ROOT / "launch/grid.sh", "--workdir", "a b"], env=variables, check=True)
    calls = (tmp_path / "calls").read_text().splitlines()
    (install,) = [call for call in calls if "|install|" in call]
    assert ("jax[cuda" in install) == has_gpu
    assert calls[-1].endswith("configs/aft_bayes.py|--workdir|a b|")


def test_the_grid_needs_neither_tensorflow_nor_pytorch():
    code = (
        "import sys, bigbird_jax.study.grid, bigbird_jax.study.worker\n"
        "print({'torch', 'tensorflow', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
