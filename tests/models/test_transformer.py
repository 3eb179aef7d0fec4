import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bigbird_jax.models.conversion import adapt, stretch_positions
from bigbird_jax.models.layers import Dropout
from bigbird_jax.models.positions import sinusoids
from tests.models.cases import (
    BART,
    SIX_ARMS,
    T5,
    VASWANI,
    logits_of,
    make_batch,
    make_spec,
    random_params,
)

DECODERS = {
    "t5": make_spec("full"),
    "vaswani": make_spec("full", VASWANI),
    "bart": make_spec("full", BART),
    **{
        f"aft-{form}": make_spec("aft", aft_form=form)
        for form in ("relative", "full", "local", "simple", "conv")
    },
}


@pytest.mark.parametrize("name", DECODERS)
def test_cached_decoding_equals_uncached(name):
    spec, batch = DECODERS[name], make_batch()
    params = random_params(spec)

    @jax.jit
    def token_by_token(params):
        model = spec.bind(params)
        memory, _ = model.encode(batch.source_BxS, batch.source_mask_BxS)
        step, cache = model.start_decoding(memory, batch.source_mask_BxS, 2, 20)

        def advance(cache, position):
            # The first beam is a decoy, which must not disturb the second.
            token_BxK = jnp.asarray(batch.previous_BxT)[:, position, None] * jnp.arange(2)
            logits_BxKxV, cache = step(token_BxK, position, cache)
            return cache, logits_BxKxV[:, 1]

        return jax.lax.scan(advance, cache, jnp.arange(20))[1].swapaxes(0, 1)

    np.testing.assert_allclose(token_by_token(params), logits_of(spec, params, batch), atol=1e-4)


@pytest.mark.parametrize("arm", SIX_ARMS)
def test_logits_do_not_depend_on_padding_neighbours_or_later_tokens(arm):
    spec, batch = make_spec(arm), make_batch()
    params = random_params(spec)
    alone = type(batch)(*(x[1:, :n] for x, n in zip(batch, (29, 29, 4, 4, 4), strict=True)))
    wanted = logits_of(spec, params, batch)[1:, :4]
    np.testing.assert_allclose(logits_of(spec, params, alone), wanted, atol=1e-4)


def test_arms_share_their_initial_weights_and_seeds_do_not():
    full = jax.jit(make_spec("full").init)()
    other = jax.jit(make_spec("aft_bayes", aft_form="local").init)()
    shared = full.keys() & other.keys()
    assert shared == {name for name in full if "positions" not in name}
    for name in shared:
        np.testing.assert_array_equal(full[name], other[name])
    assert (full["embedding"] != jax.jit(make_spec(seed=1).init)()["embedding"]).all()
    first, second = full["encoder/layers/mlp/out/kernel"]
    assert (first != second).all()


def test_each_layer_has_random_blocks_of_its_own():
    spec, batch = make_spec("bigbird"), make_batch()
    _, trace = spec.bind(random_params(spec)).encode(batch.source_BxS, batch.source_mask_BxS)
    assert (trace.extra[0] != trace.extra[1]).any()


def test_the_decoder_can_stay_on_softmax():
    assert make_spec("aft").decoder.attention.mixer == "aft"
    assert make_spec("aft", softmax_decoder=True).decoder == dataclasses.replace(
        make_spec("full", softmax_decoder=True).decoder
    )


def test_aft_conv_has_one_key_for_each_head_and_starts_as_aft_simple():
    spec = make_spec("aft", aft_form="conv")
    params = jax.jit(spec.init)()
    assert params["encoder/layers/attention/key/kernel"].shape == (2, T5.width, T5.num_heads)
    simple = {
        name: jnp.repeat(x, T5.head_dim, 2) if name.endswith("attention/key/kernel") else x
        for name, x in params.items()
        if "positions" not in name
    }
    wanted = logits_of(make_spec("aft", aft_form="simple"), simple, make_batch())
    np.testing.assert_allclose(logits_of(spec, params, make_batch()), wanted, atol=1e-4)


def test_sinusoids_are_the_papers():
    position, i = np.arange(50)[:, None], np.arange(4)
    table = sinusoids(jnp.arange(50), 8)
    np.testing.assert_allclose(table[:, 0::2], np.sin(position / 1e4 ** (2 * i / 8)), atol=1e-5)
    np.testing.assert_allclose(table[:, 1::2], np.cos(position / 1e4 ** (2 * i / 8)), atol=1e-5)


def test_dropout_keeps_the_mean_and_never_repeats_a_mask():
    dropout, ones = Dropout(0.25, jax.random.key(0)), jnp.ones(20_000)
    a, b = dropout.fork(0)(ones), dropout.fork(1)(ones)
    assert a.mean() == pytest.approx(1, abs=0.02)
    assert ((a == 0) & (b == 0)).mean() == pytest.approx(0.25**2, abs=0.01)


def converted(spec, params, batch):
    pretrained = make_spec(shape=spec.shape)
    return jax.jit(lambda *x: spec.init() | adapt(pretrained, spec, *x))(params, batch)


def test_softmax_arms_keep_every_pretrained_weight():
    params = random_params(make_spec())
    jax.tree.map(
        np.testing.assert_array_equal, converted(make_spec("bayes"), params, make_batch()), params
    )


def test_the_conversion_to_aft_is_exact_when_all_queries_are_alike():
    """Each token has the same first channel, the only one that queries read, and the same norm."""
    shape = dataclasses.replace(T5, encoder_layers=1, decoder_layers=1)
    params, batch = random_params(make_spec(shape=shape)), make_batch()
    rest = params["embedding"][:, 1:]
    params["embedding"] = jnp.insert(rest / jnp.linalg.norm(rest, axis=1)[:, None], 0, 1, axis=1)
    for side in ("encoder", "decoder"):
        name = f"{side}/layers/attention/query/kernel"
        params[name] = params[name].at[:, 1:].set(0)
    spec = make_spec("aft", shape)
    np.testing.assert_allclose(
        logits_of(spec, converted(spec, params, batch), batch),
        logits_of(make_spec(shape=shape), params, batch),
        atol=1e-4,
    )


@pytest.mark.parametrize("form", ["full", "local", "simple", "conv"])
def test_pretrained_weights_convert_to_every_form_of_aft(form):
    spec = make_spec("aft", aft_form=form)
    params = converted(spec, random_params(make_spec()), make_batch())
    assert jax.eval_shape(lambda: params) == jax.eval_shape(spec.init)


def test_the_conversion_to_aft_is_exact_for_a_query_that_is_only_a_bias():
    params, batch = random_params(make_spec(shape=BART)), make_batch()
    params |= {k: 0 * x for k, x in params.items() if k.endswith("attention/query/kernel")}
    spec = make_spec("aft", BART)
    got = logits_of(spec, converted(spec, params, batch), batch)
    np.testing.assert_allclose(got, logits_of(make_spec(shape=BART), params, batch), atol=1e-4)


def test_a_stretched_position_table_repeats_and_leaves_short_inputs_as_they_were():
    long, batch = make_spec(shape=BART), make_batch((16, 9), (12, 5))
    short = dataclasses.replace(long, max_source_length=16, max_target_length=16)
    params = random_params(short)
    stretched = stretch_positions(long, params)
    table = "encoder/position_table"
    np.testing.assert_array_equal(stretched[table], np.tile(params[table], (3, 1)))
    np.testing.assert_allclose(
        logits_of(long, stretched, batch), logits_of(short, params, batch), atol=1e-5
    )
