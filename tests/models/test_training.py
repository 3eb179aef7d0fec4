import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from bigbird_jax.config import DecodeConfig, TrainConfig
from bigbird_jax.models import transformer
from bigbird_jax.models.spec import cross_entropy
from bigbird_jax.training.optimizer import learning_rate, make_optimizer
from bigbird_jax.training.step import initial_state, train_step
from tests.models.cases import (
    END,
    SIX_ARMS,
    VASWANI,
    generate,
    make_batch,
    make_spec,
    random_params,
)

CONFIG = TrainConfig(steps=150, warmup_steps=5, learning_rate=2e-2)


def stepper(spec, config):
    return jax.jit(functools.partial(train_step, spec, config), donate_argnums=0)


def first_step(batch, **changes):
    spec, config = make_spec(), dataclasses.replace(CONFIG, **changes)
    return stepper(spec, config)(initial_state(config, random_params(spec)), batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "changes"),
    [
        *(
            pytest.param(
                make_spec(arm), {}, id=arm, marks=() if "bayes" in arm else pytest.mark.thorough
            )
            for arm in SIX_ARMS
        ),
        pytest.param(
            make_spec(shape=VASWANI),
            {"optimizer": "adamw", "schedule": "noam", "warmup_steps": 30},
            id="vaswani",
        ),
        pytest.param(
            make_spec("aft", aft_form="full"),
            {"optimizer": "adafactor"},
            id="aft-full",
        ),
    ],
)
def test_every_arm_overfits_a_few_examples(spec, changes):
    config, batch = dataclasses.replace(CONFIG, **changes), make_batch((40, 29, 35), (8, 5, 7))
    state, step = initial_state(config, jax.jit(spec.init)()), stepper(spec, config)
    for _ in range(config.steps):
        state, metrics = step(state, batch)
    assert metrics["loss"] < 0.1
    tokens = generate(spec, state.params, batch, DecodeConfig(1, 0, 8, no_repeat_ngram=0))
    np.testing.assert_array_equal(tokens, np.where(batch.target_mask_BxT, batch.target_BxT, END))


@pytest.mark.parametrize("changes", [{"accumulate": 2}, {"remat": True}])
def test_accumulation_and_remat_leave_the_gradient_as_it_is(changes):
    # The two documents differ in length, so a mean of means would be wrong.
    (plain, wanted), (other, got) = first_step(make_batch()), first_step(make_batch(), **changes)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-7)
    jax.tree.map(close, got, wanted)
    jax.tree.map(close, *(optax.tree.get(s.optimizer, "mu") for s in (other, plain)))


def test_the_step_donates_its_state_and_draws_new_dropout_each_time():
    spec, config = make_spec(), dataclasses.replace(CONFIG, dropout=0.3, learning_rate=1e-12)
    step, start = stepper(spec, config), initial_state(config, random_params(spec))
    state, first = step(start, make_batch())
    assert all(x.is_deleted() for x in start.params.values())
    assert abs(first["loss"] - step(state, make_batch())[1]["loss"]) > 1e-3
    assert (
        first["loss"] == step(initial_state(config, random_params(spec)), make_batch())[1]["loss"]
    )


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_loss_is_smoothed_cross_entropy_over_real_tokens(smoothing):
    batch = make_batch()
    logits = np.random.default_rng(0).normal(size=(2, 20, 24)).astype(np.float32)
    labels = optax.smooth_labels(jax.nn.one_hot(batch.target_BxT, 24), smoothing)
    wanted = optax.softmax_cross_entropy(logits, labels)[batch.target_mask_BxT].sum()
    got = cross_entropy(logits, batch.target_BxT, batch.target_mask_BxT, smoothing)
    np.testing.assert_allclose(got, wanted, rtol=1e-5)


def test_unrolled_layers_give_the_loops_gradient(monkeypatch):
    _, looped = first_step(make_batch())
    monkeypatch.setattr(transformer, "UNROLLED_FROM", 0)
    _, unrolled = first_step(make_batch())
    for name in ("loss", "gradient_norm"):
        np.testing.assert_allclose(unrolled[name], looped[name], rtol=1e-5)


def test_noam_is_the_papers_schedule():
    step, width, warmup = np.arange(1.0, 200), 512, 40
    config = TrainConfig(
        schedule="noam", warmup_steps=warmup, learning_rate=(width * warmup) ** -0.5
    )
    wanted = width**-0.5 * np.minimum(step**-0.5, step * warmup**-1.5)
    np.testing.assert_allclose(learning_rate(config, step - 1), wanted, rtol=1e-5)


@pytest.mark.parametrize("warmup", [0, 1, 10])
def test_cosine_peaks_after_the_warm_up_and_wastes_no_step(warmup):
    config = TrainConfig(steps=100, warmup_steps=warmup, learning_rate=2.0)
    rates = np.asarray(learning_rate(config, np.arange(100)))
    assert (rates.argmax(), rates.max()) == (max(warmup - 1, 0), 2.0)
    assert 0 < rates.min() == rates[-1] < 0.01


def test_gradients_are_clipped_and_adamw_decays_only_matrices():
    params = {"a/kernel": np.ones(4, np.float32), "a/scale": np.ones(4, np.float32)}
    optimizer = make_optimizer(TrainConfig(optimizer="adamw", clip_norm=0.5))
    start = optimizer.init(params)
    _, state = optimizer.update(params, start, params)
    assert optax.tree.norm(optax.tree.get(state, "mu")) == pytest.approx(0.1 * 0.5)
    updates, _ = optimizer.update(optax.tree.zeros_like(params), start, params)
    assert (updates["a/kernel"] < 0).all()
    assert (updates["a/scale"] == 0).all()
