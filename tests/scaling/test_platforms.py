"""What accelerators and clusters do differently from one machine, with stand-ins for them."""

import errno
import fcntl
import functools
import json
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.clusters import ClusterEnv

from bigbird_jax.config import TrainConfig, build_config, find_config, load_config
from bigbird_jax.runtime.devices import accelerator_left_free
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.hosts import ALONE, Hosts, find_hosts
from bigbird_jax.study import environment, grid, processes, results
from bigbird_jax.study.run_folder import RunFolder
from bigbird_jax.training.optimizer import make_optimizer
from tests.models.cases import BART, make_spec
from tests.study.cases import ROOT, write_corpus

# A stand-in accelerator, which is really the CPU, counts how often JAX claims it.
GRID_FROM_PYTHON = """
import json, sys
import jax.extend.backend
from jax._src import xla_bridge
from bigbird_jax.config import build_config
from bigbird_jax.study import grid, processes

claims = []
def claim():
    claims.append(1)
    return xla_bridge.make_cpu_client()

jax.extend.backend.register_backend_factory("standin", claim, priority=500)
jax.config.update("jax_platforms", "standin,cpu")
processes.probe_environment = lambda: json.loads(sys.argv[4])
grid.work = lambda *_: print(len(claims))
study = build_config({"arms": ["bayes"], "model.init": sys.argv[1], "data.source": sys.argv[2]})
grid.run_grid(study, sys.argv[3])
print(xla_bridge.backends_are_initialized())
jax.numpy.ones(2).sum()
print(len(claims))
"""


@pytest.mark.slow
def test_a_grid_called_from_python_leaves_the_accelerator_to_its_workers(model, tmp_path):
    corpus, probed = write_corpus(tmp_path / "corpus"), json.dumps(environment.describe())
    line = [sys.executable, "-c", GRID_FROM_PYTHON, model, corpus, tmp_path / "work", probed]
    process = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    # It is unclaimed while the worker runs, and the caller can still claim it afterwards.
    assert process.stdout.split() == ["0", "False", "1"], process.stderr


def test_a_caller_that_already_holds_the_accelerator_is_warned(monkeypatch, capsys):
    held = jnp.ones(2)
    for platform, warnings in (("cpu", 0), ("gpu", 1)):
        monkeypatch.setattr(jax, "default_backend", lambda platform=platform: platform)
        with accelerator_left_free():
            assert capsys.readouterr().err.count("Warning") == warnings
    assert held.devices() == {jax.devices()[0]}


@pytest.mark.parametrize("name", ["adam", "adamw", "adafactor"])
def test_every_parameter_that_starts_at_zero_moves_at_the_learning_rate(name):
    # A gate's matrix is wide enough for Adafactor to factor, and the others are not.
    shapes = {(2, 128, 128)}
    for spec in (make_spec("aft"), make_spec("aft", BART, aft_form="conv")):
        shapes |= {x.shape for x in jax.eval_shape(spec.init).values()}
    rng = np.random.default_rng(0)
    zeros = {str(shape): np.zeros(shape, np.float32) for shape in shapes}
    grads = {key: rng.choice(np.float32([-1, 1]), x.shape) for key, x in zeros.items()}
    optimizer = make_optimizer(TrainConfig(optimizer=name, learning_rate=1e-3, warmup_steps=1))
    updates, _ = jax.jit(lambda g, x: optimizer.update(g, optimizer.init(x), x))(grads, zeros)
    for key, update in updates.items():
        np.testing.assert_allclose(update, -1e-3 * grads[key], rtol=0.01, err_msg=key)


def test_adafactors_state_is_laid_out_as_in_released_checkpoints():
    params = {"kernel": np.zeros((128, 128), np.float32)}
    released = optax.chain(optax.clip_by_global_norm(1), optax.adafactor(lambda step: 1))
    ours = make_optimizer(TrainConfig(optimizer="adafactor"))
    layouts = [jax.tree.leaves_with_path(jax.eval_shape(x.init, params)) for x in (ours, released)]
    assert layouts[0] == layouts[1]


def test_the_type_that_float32_products_are_rounded_to_is_measured(monkeypatch):
    def rounded(x, bits):
        return np.round(x * 2.0**bits) / 2.0**bits

    assert environment.describe()["float32_products"] == "float32"
    for name, rounding in (
        ("bfloat16", functools.partial(rounded, bits=7)),
        ("tensorfloat32", functools.partial(rounded, bits=10)),
        ("tensorfloat32", lambda x: np.floor(x * 2.0**10) / 2.0**10),
        ("bfloat16_3x", functools.partial(rounded, bits=16)),
    ):
        monkeypatch.setattr(jnp, "matmul", lambda x, y, rounding=rounding: rounding(x) @ y)
        assert environment.float32_products() == name


@pytest.mark.parametrize("name", ["one_gpu", "arxiv", "pubmed", "transformer"])
def test_a_config_for_an_accelerator_trains_in_bfloat16(name):
    assert load_config(find_config(name)).model.precision == "bfloat16"


def test_on_a_tpu_slice_each_process_takes_the_place_that_jax_finds(monkeypatch, capsys):
    # The real one would ask a metadata server. The stand-in insists on its signature.
    detect = mock.create_autospec(ClusterEnv.auto_detect_unset_distributed_params)
    monkeypatch.setattr(ClusterEnv, "auto_detect_unset_distributed_params", detect)
    detect.return_value = "worker-0:8482", 4, 2, None
    assert find_hosts("auto", 1, None) == Hosts("worker-0:8482", 4, 2)
    assert detect.call_args.kwargs["num_processes"] is None
    detect.return_value = None, None, None, None
    assert find_hosts("auto", 1, None) == ALONE
    assert "works alone" in capsys.readouterr().err
    detect.side_effect = ConnectionError("no answer")
    with pytest.raises(UserError, match="--coordinator HOST:PORT"):
        find_hosts("auto", 1, None)
    assert find_hosts("named:1", 2, 1) == Hosts("named:1", 2, 1)


@pytest.mark.parametrize("flock", [None, OSError(errno.ENOSYS, "")], ids=["local", "missing"])
def test_the_tasks_of_an_array_need_no_locks_between_hosts(tmp_path, monkeypatch, flock):
    source, workdir = str(write_corpus(tmp_path / "corpus")), tmp_path / "work"
    study = build_config({"arms": ["lead"], "seeds": [0, 1], "data.source": source})
    own, other = (RunFolder(workdir, "lead", seed) for seed in (0, 1))
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=flock))
    monkeypatch.setattr(processes, "probe_environment", environment.describe)
    grid.prepare_grid(study, workdir, "refuse")
    # The other task has begun, on another host, and has saved nothing yet.
    (other.path / "model.json").write_text("{}")
    write = results._write

    def overtaken(*arguments):
        """The other task ends after this one has read the folders for the last time."""
        if own.is_finished() and writes.call_count > 2:
            other.write("result.json", {"status": "finished"})
        return write(*arguments)

    monkeypatch.setattr(results, "_write", writes := mock.Mock(side_effect=overtaken))
    monkeypatch.setattr(grid, "work", lambda *_: own.write("result.json", {"status": "finished"}))
    grid.run_grid(study, workdir, task=0)
    assert (other.path / "model.json").exists()
    rows = json.loads((workdir / "results.json").read_text())["runs"]
    assert [row["status"] for row in rows] == ["finished", "finished"]
