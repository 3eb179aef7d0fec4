import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigbird_jax.config import TrainConfig
from bigbird_jax.training.sharding import share_of, split_axis
from tests.scaling.cases import ended, free_address
from tests.study.cases import ROOT

# Each program takes seconds to compile. docs/scaling.md has the command for every arm and layout.
SAMPLE = ("[bayes-sharded]", "[bayes-copied]", "[xlnet]", "not learns")


@pytest.mark.slow
def test_on_four_simulated_devices():
    tests = ["tests/scaling/on_four_devices.py", "-k", " or ".join(SAMPLE)]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout
    assert "12 deselected" in process.stdout


@pytest.mark.slow
def test_two_processes_save_restore_and_fail_together(tmp_path):
    line = [sys.executable, "-m", "tests.scaling.in_two_processes", tmp_path, free_address()]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    statuses, outputs = ended(
        *(subprocess.Popen([*line, i], env=variables, **options) for i in "01")
    )
    assert statuses == [0, 0], "".join(outputs)
    assert "Traceback" not in "".join(outputs)
    assert not (tmp_path / "of_rank_1").exists()


@given(batch_size=st.integers(1, 9), accumulate=st.integers(1, 40), devices=st.integers(1, 70))
def test_the_devices_cover_a_step_in_passes_no_larger_than_a_batch(batch_size, accumulate, devices):
    config = TrainConfig(batch_size=batch_size, accumulate=accumulate)
    share = share_of(config, devices)
    assert share.documents <= batch_size
    assert devices * np.prod(share) >= batch_size * accumulate
    assert devices * (share.passes - 1) * batch_size < batch_size * accumulate
    assert share_of(config, 1) == (accumulate, batch_size)


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("embedding", (32128, 512), 0),
        ("embedding", (50265, 768), 1),
        ("encoder/layers/mlp/out/kernel", (24, 8, 6), 1),
        ("encoder/layers/mlp/out/kernel", (24, 7, 6), None),
        ("encoder/layers/mlp/out/bias", (24, 512), None),
    ],
)
def test_a_matrix_is_split_evenly_and_never_by_layer(name, shape, axis):
    assert split_axis(name, shape, 4) == axis
