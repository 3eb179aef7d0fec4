import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from bigbird_jax.config import TrainConfig
from bigbird_jax.models.linear import wide_product
from bigbird_jax.training import loss_scale
from bigbird_jax.training.step import initial_state, train_step
from tests.models.cases import BART, logits_of, make_batch, make_spec, random_params

CONFIG = TrainConfig(steps=30, warmup_steps=5, learning_rate=5e-3)
NARROW = ["bfloat16", "float16"]


def spec_in(precision, *arguments):
    return dataclasses.replace(make_spec(*arguments), precision=precision)


@functools.cache
def stepper(precision):
    return jax.jit(functools.partial(train_step, spec_in(precision), CONFIG))


def start(precision, **scaling):
    state = initial_state(CONFIG, random_params(make_spec()), precision)
    return state._replace(optimizer=state.optimizer._replace(**scaling)) if scaling else state


@functools.cache
def losses(precision):
    state, history = start(precision), []
    for _ in range(CONFIG.steps):
        state, metrics = stepper(precision)(state, make_batch())
        history.append(float(metrics["loss"]))
    return history


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize("precision", NARROW)
def test_16_bit_training_ends_within_2_percent_of_float32(precision):
    wanted, got = losses("float32"), losses(precision)
    assert wanted[-1] < 0.8 * wanted[0]
    assert got != wanted
    assert got[-1] == pytest.approx(wanted[-1], rel=0.02)


def test_an_overflowed_step_is_skipped_and_halves_the_scale():
    before = start("float16", scale=jnp.float32(2**30), calm_steps=jnp.int32(7))
    after, metrics = stepper("float16")(before, make_batch())
    assert metrics["skipped"]
    assert metrics["loss"] == pytest.approx(losses("float16")[0])
    assert (after.step, after.optimizer.scale, after.optimizer.calm_steps) == (1, 2**29, 0)
    kept = [(state.params, state.optimizer.inner) for state in (after, before)]
    jax.tree.map(np.testing.assert_array_equal, *kept)


def test_the_scale_doubles_after_enough_calm_steps():
    state, scales = start("float16", calm_steps=jnp.int32(loss_scale.PATIENCE - 2)), []
    for _ in range(3):
        state, metrics = stepper("float16")(state, make_batch())
        assert not metrics["skipped"]
        scales.append(state.optimizer.scale / loss_scale.FIRST_SCALE)
    assert scales == [1, 2, 2]


def test_float16_survives_a_residual_stream_beyond_its_range():
    params = random_params(make_spec())
    for side in ("encoder", "decoder"):
        params[f"{side}/layers/mlp/out/kernel"] *= 1e4
        params[f"{side}/layers/mlp/hidden/kernel"] *= 1e2
    wanted, got = (logits_of(spec_in(p), params, make_batch()) for p in ("float32", "float16"))
    np.testing.assert_allclose(got, wanted, atol=0.02)


@pytest.mark.parametrize("precision", NARROW)
def test_products_with_weights_are_16_bit_both_ways_and_the_state_is_float32(precision):
    # Attention's own products have neither of these sizes.
    shape = dataclasses.replace(BART, width=18, mlp_width=34)
    spec = spec_in(precision, "full", shape)
    state = jax.eval_shape(lambda: initial_state(CONFIG, spec.init(), precision))
    traced = jax.jit(functools.partial(train_step, spec, CONFIG)).trace(state, make_batch())
    operands = [
        [x.aval for x in equation.invars]
        for equation in equations(traced.jaxpr.jaxpr)
        if equation.primitive.name == "dot_general"
    ]
    with_weights = [pair for pair in operands if any(18 in x.shape for x in pair)]
    # Forward and twice backward: 6 in an encoder layer, 10 in a decoder layer, and the logits.
    assert len(with_weights) == 3 * 17
    assert {x.dtype.name for pair in with_weights for x in pair} == {precision}
    after, metrics = traced.out_info
    assert {x.dtype.name for x in [*after.params.values(), metrics["loss"]]} == {"float32"}


@pytest.mark.parametrize(("precision", "arm"), [("bfloat16", "full"), ("float16", "aft")])
def test_decoding_keeps_a_16_bit_cache_and_casts_no_weight_for_each_token(precision, arm):
    # The path of an accelerator. The CPU's kernels widen all to float32.
    spec = dataclasses.replace(make_spec(arm, fused=False), precision=precision)
    batch, params = make_batch(), random_params(spec)
    kernels = {x.shape[-2:] for name, x in params.items() if name.endswith(("kernel", "embedding"))}

    @jax.jit
    def first_logits(params):
        model = spec.bind(params)
        memory, _ = model.encode(batch.source_BxS, batch.source_mask_BxS)
        step, cache = model.start_decoding(memory, batch.source_mask_BxS, 1, 20)
        arguments = batch.previous_BxT[:, :1], jnp.int32(0), cache
        assert memory.dtype == jnp.float32
        assert {x.dtype.name for x in jax.tree.leaves(cache.layers)} == {precision}
        for equation in equations(jax.make_jaxpr(step)(*arguments).jaxpr):
            if equation.primitive.name == "convert_element_type":
                assert equation.invars[0].aval.shape not in kernels
        return step(*arguments)[0]

    logits = first_logits(params)
    assert logits.dtype == jnp.float32
    np.testing.assert_allclose(logits, logits_of(make_spec(arm), params, batch)[:, :1], atol=0.05)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_wide_product_has_the_plain_products_value_and_derivatives(axis):
    x, matrix = np.random.default_rng(0).normal(size=(2, 5, 5)).astype(np.float32)

    def all_of(product):
        def f(x, matrix):
            return jnp.sin(product(x[None], matrix)).sum()

        return jax.jvp(f, (x, matrix), (matrix, x)), jax.grad(f, (0, 1))(x, matrix)

    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-5),
        all_of(lambda x, matrix: wide_product(x, matrix, axis)),
        all_of(lambda x, matrix: x @ (matrix.T if axis else matrix)),
    )
