"""The step on four simulated devices. test_devices.py runs these in a process that has them."""

import dataclasses
import functools
import math
import re

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from bigbird_jax import Summarizer
from bigbird_jax.attention import attend
from bigbird_jax.config import RunConfig, TrainConfig
from bigbird_jax.config.schema import BertSumConfig, DmcaConfig, ParallelConfig, XLNetConfig
from bigbird_jax.models import bertsum, xlnet
from bigbird_jax.models.bertsum import BertSumSpec
from bigbird_jax.models.dmca import DmcaSpec
from bigbird_jax.models.xlnet import XLNetSpec
from bigbird_jax.study import dry_run
from bigbird_jax.training.checkpoints import Checkpoints
from bigbird_jax.training.sharding import ONE_DEVICE, layout_for
from bigbird_jax.training.step import initial_state, train_step
from tests.attention.cases import PATTERN, inputs, make_bias
from tests.models.cases import SIX_ARMS, make_batch, make_spec, random_params
from tests.rivals import cases as rivals
from tests.study.cases import records

CONFIG = TrainConfig(steps=4, batch_size=4, learning_rate=1e-2)
# Only what runs along the source has a size that 11 divides: 11 blocks of 4 tokens.
BATCH = make_batch((44, 29, 35, 40, 21, 44), (8, 5, 7, 3, 8, 6))
COLLECTIVE = r"= (.*) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\S*\("


def spread(config, shard_state, devices=0):
    return layout_for(RunConfig(train=config, parallel=ParallelConfig(devices, shard_state)))


@functools.cache
def compiled(spec, config, layout):
    """The step, and the batch that it takes."""
    state = layout.place(start(spec, config))
    rows, count = np.array(layout.own_rows(config)), config.batch_size * config.accumulate
    batch = jax.tree.map(lambda x: x[rows % count], BATCH)
    batch = batch._replace(target_mask_BxT=batch.target_mask_BxT & (rows < count)[:, None])
    step = jax.jit(
        functools.partial(train_step, spec, config, layout=layout),
        out_shardings=(layout.shardings(state), None),
    )
    batch = layout.place_batch(batch)
    return step.lower(state, batch).compile(), batch


@functools.cache
def start(spec, config, deviation=0.3):
    """Made without compiling anything. No step here donates it."""
    params = jax.device_get(random_params(spec, deviation))
    like = jax.eval_shape(lambda: initial_state(config, params, spec.precision))
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)._replace(params=params)


def train(spec, config, layout, state, steps):
    """The state, and the metrics of each step."""
    (program, batch), state, history = compiled(spec, config, layout), layout.place(state), []
    for _ in range(steps):
        state, metrics = jax.block_until_ready(program(state, batch))
        history.append(jax.device_get(metrics))
    return state, history


def assert_same_curves(got, wanted):
    for name in ("loss", "gradient_norm", "tokens"):
        curves = ([metrics[name] for metrics in history] for history in (got, wanted))
        np.testing.assert_allclose(*curves, rtol=0, atol=1e-4, err_msg=name)


def traffic(program):
    """The kind and the shape of each array that passes between devices."""
    return [
        (kind, tuple(map(int, re.findall(r"\d+", shape))))
        for shapes, kind in re.findall(COLLECTIVE, program.as_text())
        for shape in re.findall(r"\[([\d,]*)\]", shapes)
    ]


def bytes_on_a_device(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("shard_state", [False, True], ids=["copied", "sharded"])
@pytest.mark.parametrize("arm", SIX_ARMS)
def test_an_arm_learns_as_on_one_device_and_sends_only_weights(arm, shard_state):
    spec, layout = make_spec(arm), spread(CONFIG, shard_state)
    state, history = train(spec, CONFIG, layout, start(spec, CONFIG), 4)
    assert_same_curves(history, train(spec, CONFIG, ONE_DEVICE, start(spec, CONFIG), 4)[1])
    sent = traffic(compiled(spec, CONFIG, layout)[0])
    size = sum(x.size for x in state.params.values())
    assert all(math.prod(shape) % 11 for _, shape in sent)
    if shard_state:
        gathered = {math.prod(shape) for kind, shape in sent if kind == "all-gather"}
        # One layer's matrices, or the embeddings, and never a whole stack of layers.
        assert max(gathered) == state.params["encoder/layers/mlp/out/kernel"].size // 2
        assert bytes_on_a_device(state) < 0.28 * 3 * 4 * size
    else:
        assert {kind for kind, _ in sent} == {"all-reduce"}
        assert sum(math.prod(shape) for _, shape in sent if shape) == size
        assert bytes_on_a_device(state.params) == 4 * size


@pytest.mark.parametrize(
    "spec",
    [
        DmcaSpec(rivals.shaped(), DmcaConfig("M", experts=4), 16),
        XLNetSpec(rivals.shaped(**xlnet.FORM), XLNetConfig(8, 4)),
        BertSumSpec(rivals.shaped(**bertsum.FORM), BertSumConfig(head_mlp_width=8), 32),
    ],
    ids=["dmca", "xlnet", "bertsum"],
)
def test_a_rival_learns_as_on_one_device(spec):
    config, rng = dataclasses.replace(CONFIG, dropout=0.1), np.random.default_rng(0)
    batch = jax.tree.map(
        lambda x: rng.integers(0, 2, (4, *x.shape[1:])).astype(x.dtype) | (x[:1] != 0),
        jax.device_get(spec.largest_batch()),
    )
    curves = []
    for layout in (spread(config, True), ONE_DEVICE):
        state = layout.place(initial_state(config, rivals.random_params(spec)))
        step = functools.partial(train_step, spec, config, layout=layout)
        curves.append([jax.jit(step)(state, layout.place_batch(batch))[1]])
    assert_same_curves(*curves)


def test_a_dry_run_knows_what_each_device_holds():
    spec, run = make_spec(), RunConfig(train=CONFIG, parallel=ParallelConfig(shard_state=True))
    held = bytes_on_a_device(layout_for(run).place(start(spec, CONFIG)))
    assert dry_run.size(run, spec.shape, 4).state_bytes == held


def test_float16_skips_an_overflow_on_every_shard_and_goes_on_from_a_checkpoint(tmp_path):
    # Five documents leave the four devices with uneven passes, and one with none that is real.
    spec = dataclasses.replace(make_spec(), precision="float16")
    config = dataclasses.replace(CONFIG, batch_size=1, accumulate=5, optimizer="adafactor")
    layout = spread(config, True)

    def scaled(state, scale):
        return state._replace(optimizer=state.optimizer._replace(scale=np.float32(scale)))

    steep = scaled(start(spec, config, deviation=2), 2.0**127)
    state, (metrics,) = train(spec, config, layout, steep, 1)
    assert (metrics["skipped"], state.optimizer.scale) == (True, 2.0**126)
    jax.tree.map(np.testing.assert_array_equal, state.params, steep.params)

    state, _ = train(spec, config, layout, scaled(start(spec, config), 8), 1)
    Checkpoints(tmp_path, layout).save(state, {})
    restored, _ = Checkpoints(tmp_path).restore(state)
    got, wanted = (
        train(spec, config, layout, state, 2),
        train(spec, config, ONE_DEVICE, restored, 2),
    )
    losses = ([metrics["loss"] for metrics in history] for _, history in (got, wanted))
    np.testing.assert_allclose(*losses, rtol=2e-3)


def test_a_checkpoint_is_written_in_shards_and_restored_under_any_layout(tmp_path):
    state, sharded = start(make_spec(), CONFIG), spread(CONFIG, True)
    Checkpoints(tmp_path / "whole").save(state, {})
    Checkpoints(tmp_path / "shards", sharded).save(sharded.place(state), {})
    stored = ocp.StandardCheckpointHandler().metadata(epath.Path(tmp_path, "shards/0/state"))
    embedding = stored["params.embedding"]
    assert 4 * math.prod(embedding.storage.chunk_shape) == math.prod(embedding.shape)
    for folder in ("whole", "shards"):
        for layout in (sharded, spread(CONFIG, True, 2), spread(CONFIG, False, 3)):
            restored, _ = Checkpoints(tmp_path / folder, layout).restore(state, mend=False)
            jax.tree.map(np.testing.assert_array_equal, restored, state)
            assert jax.tree.map(lambda x: x.sharding, restored) == layout.shardings(state)


@pytest.mark.parametrize(
    ("batch_size", "accumulate", "shard_state", "devices"),
    [(1, 1, False, 1), (1, 3, False, 3), (4, 32, False, 4), (1, 1, True, 4)],
)
def test_a_run_takes_every_device_that_it_has_work_for(
    batch_size, accumulate, shard_state, devices
):
    config = TrainConfig(batch_size=batch_size, accumulate=accumulate)
    assert spread(config, shard_state).size == devices


@pytest.mark.parametrize("mixer", ["softmax", "aft"])
def test_attention_in_a_users_shard_map_sums_a_shared_biass_gradient(mixer):
    (*qkv, mask), bias = inputs((40, 33, 0, 21)), make_bias("relative", 0)
    mesh, spec = jax.sharding.Mesh(jax.devices(), "batch"), jax.sharding.PartitionSpec

    def plain(qkv, mask, bias):
        return attend(*qkv, mask=mask, bias=bias, pattern=PATTERN, mixer=mixer).output

    def gradients(function):
        loss = jax.grad(lambda qkv, bias: (function(qkv, mask, bias) ** 2).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(loss)(qkv, bias))

    split = spec("batch")
    sharded = jax.shard_map(plain, mesh=mesh, in_specs=(split, split, spec()), out_specs=split)
    for got, wanted in zip(gradients(sharded), gradients(plain), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_batch_is_spread_over_the_devices_and_changes_no_summary(model):
    summarizer = Summarizer(model, batch_size=2, max_input_length=64)
    texts = [row["article"][: 30 + 2 * i] for i, row in enumerate(records(7))]
    assert summarizer.system.batch_capacity == 8
    together = summarizer.system.summarize_batch(texts)
    assert [x.text for x in together] == [summarizer.system.summarize(x).text for x in texts]
    assert len({x.text for x in together}) > 1
