"""The launch scripts, against stand-ins that record how Python and Slurm are called."""

import os
import subprocess

import pytest

from tests.study.cases import ROOT


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "bin").mkdir()
    record = f'printf "%s|" "$JAX_PLATFORMS$JAX_LOCAL_DEVICE_IDS" "$@" >> {tmp_path}/calls'
    record += f"; echo >> {tmp_path}/calls"
    stand_ins = {
        "python": f'{record}; case "$*" in *--dry-run) echo "Runs: 14";; *"pip show"*) exit 1;; '
        "*experiments.grid*) exit ${STATUS:-0};; esac",
        "nvidia-smi": 'echo "$CARDS"',
        "sbatch": record,
        "scontrol": "echo node7; echo node8",
        "srun": 'shift; SLURM_PROCID=3 SLURM_LOCALID=1 exec "$@"',
    }
    for name, script in stand_ins.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "calls").touch()

    def run(script, *arguments, **variables):
        variables |= {"VENV": str(tmp_path), "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
        process = subprocess.run([ROOT / "launch" / script, *arguments], env=variables)
        return process.returncode, (tmp_path / "calls").read_text().splitlines()

    return run


def test_the_gpu_script_insists_on_a_gpu(launch):
    assert launch("gpu.sh") == (2, [])
    _, calls = launch("gpu.sh", "--workdir", "a b", CARDS="GPU 0: Some Card")
    assert calls[-1].startswith("cuda,cpu|")
    assert calls[-1].endswith("|--config|one_gpu|--workdir|a b|")


def test_the_tpu_script_installs_its_build_of_jax(launch):
    _, calls = launch("tpu.sh", "--config", "arxiv")
    assert any(call.endswith("|install|--quiet|jax[tpu]|") for call in calls)
    assert calls[-1].startswith("tpu,cpu|")
    assert calls[-1].endswith("|--config|arxiv|")


def test_an_array_has_a_task_for_each_run(launch):
    assert launch("slurm.sh", "--gpus=1") == (2, [])
    _, calls = launch("slurm.sh", "array", "--gpus=1", "--", "--workdir", "a b")
    assert calls[-1] == f"|--array=0-13|--gpus=1|{ROOT}/launch/slurm_job.sh|{ROOT}|--workdir|a b|"
    status, calls = launch("slurm_job.sh", ROOT, SLURM_ARRAY_TASK_ID="5", STATUS="1")
    assert status == 1
    assert calls[-1].endswith("|--task|5|")


def test_each_task_of_a_job_learns_its_place_and_its_gpu(launch):
    job = {"SLURM_NTASKS": "4", "SLURM_JOB_ID": "10042", "SLURM_JOB_NODELIST": "node[7-8]"}
    status, calls = launch("slurm_job.sh", ROOT, "--workdir", "a b", **job)
    assert (status, calls[-1][:2]) == (0, "1|")
    assert calls[-1].endswith("|a b|--processes|4|--coordinator|node7:20042|--process-id|3|")
