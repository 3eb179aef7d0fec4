"""What accelerators and clusters do differently from one machine, with stand-ins for them."""

import errno
import fcntl
import functools
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.clusters import ClusterEnv

from bigbird_jax.config import TrainConfig, build_config, find_config, load_config
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.hosts import ALONE, Hosts, find_hosts
from bigbird_jax.study import environment, grid, processes, results
from bigbird_jax.study.run_folder import RunFolder
from bigbird_jax.training.optimizer import make_optimizer
from tests.study.cases import write_corpus


@pytest.mark.parametrize("name", ["adam", "adamw", "adafactor"])
def test_a_parameter_that_starts_at_zero_moves_as_far_as_any_other(name):
    rng = np.random.default_rng(0)
    shapes = {"factored": (2, 128, 128), "table": (32, 2), "bias": (8,), "scalar": ()}
    zeros = {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}
    grads = {key: rng.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
    optimizer = make_optimizer(TrainConfig(optimizer=name, learning_rate=1e-3, warmup_steps=1))
    updates, _ = jax.jit(lambda g, x: optimizer.update(g, optimizer.init(x), x))(grads, zeros)
    for update in updates.values():
        assert np.sqrt(np.mean(np.square(update))) == pytest.approx(1e-3, rel=0.05)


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
