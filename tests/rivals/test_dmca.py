import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_jax.attention import compressed
from bigbird_jax.config import Architecture
from bigbird_jax.config.schema import DmcaConfig
from bigbird_jax.models import dmca
from bigbird_jax.models.dmca import DmcaSpec, Sequences
from bigbird_jax.models.experts import Experts, imbalance
from bigbird_jax.models.layers import NO_DROPOUT
from tests.rivals.cases import random_params, shaped, tokens

LENGTH = 17
SPEC = DmcaSpec(shaped(scale_queries=True), DmcaConfig("MLF", block_size=5, experts=3), LENGTH)
PARAMS = random_params(SPEC)


@jax.jit
def logits(ids):
    model = SPEC.bind(PARAMS)
    return model.logits(model(ids, ids >= 0)[0])


@given(st.integers(0, LENGTH - 1), st.integers(1, 99))
@settings(max_examples=60)
def test_no_token_sees_a_later_one(place, seed):
    ids = tokens(1, LENGTH)
    other = ids.copy()
    other[0, place:] = tokens(LENGTH - place, seed=seed)
    other[0, place] = 1
    ours, theirs = logits(ids)[0], logits(other)[0]
    np.testing.assert_allclose(ours[:place], theirs[:place], atol=1e-6)
    assert abs(ours[place] - theirs[place]).max() > 1e-3


@pytest.mark.parametrize(
    ("kind", "sees"),
    [
        ("M", lambda t, s: s == t or s // 3 * 3 + 2 <= t),
        ("L", lambda t, s: s <= t and s // 4 == t // 4),
        ("F", lambda t, s: s <= t),
    ],
)
def test_each_kind_of_layer_reads_exactly_its_own_tokens(kind, sees):
    spec = DmcaSpec(shaped(), DmcaConfig(kind, block_size=4), 11)
    layer = spec.bind(random_params(spec)).stack["layer_0"]
    x = np.random.default_rng(0).normal(size=(1, 11, 8)).astype(np.float32)
    jacobian = jax.jit(jax.jacrev(lambda x: layer(x, x[:, :, 0] < 9, NO_DROPOUT)[0][0, :, 0]))(x)
    wanted = [[sees(t, s) for s in range(11)] for t in range(11)]
    np.testing.assert_array_equal(abs(jacobian[:, 0]).sum(2) > 0, wanted)


def test_loss_and_gradients_agree_with_the_unfused_model(monkeypatch):
    monkeypatch.setattr(compressed, "queries_at_once", lambda: 4)
    monkeypatch.setattr(dmca, "LOGITS_AT_ONCE", 6)
    mask = np.arange(LENGTH) < np.array([[LENGTH], [8]])
    batch = Sequences(tokens(2, LENGTH), mask, tokens(2, LENGTH, seed=1), mask)
    plain = dataclasses.replace(SPEC, config=dataclasses.replace(SPEC.config, unfused=True))

    def reference(params):
        model = plain.bind(params)
        x, _, imbalance_B = model(batch.source_BxS, mask)
        wanted = jax.nn.one_hot(batch.target_BxT, 23) * mask[:, :, None]
        charge = 0.01 * (imbalance_B * mask.sum(1)).sum()
        return charge - (jax.nn.log_softmax(model.logits(x)) * wanted).sum()

    def fast(params):
        return SPEC.bind(params).loss(batch, 0, NO_DROPOUT, True)

    ours, theirs = (jax.jit(jax.value_and_grad(f))(PARAMS) for f in (fast, reference))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4), ours, theirs)


def test_decoding_from_the_cache_gives_the_whole_sequences_logits():
    @jax.jit
    def decoded(article, used, rest_KxT):
        model = SPEC.bind(PARAMS)
        step, cache = model.start_decoding(model(article, article >= 0)[1], used, 2, 8)

        def one(cache, inputs):
            logits_1xKxV, cache = step(inputs[0][None], inputs[1], cache)
            return cache, logits_1xKxV[0]

        return jax.lax.scan(one, cache, (rest_KxT.T, jnp.arange(8)))[1]

    # Every phase of the compression and of the blocks, with other tokens as the padding.
    for used in range(10):
        article, rest = tokens(1, 9), tokens(2, 8, seed=1)
        ours = decoded(article, used, rest)
        for beam in range(2):
            whole = np.resize(np.concatenate([article[0, :used], rest[beam]]), (1, LENGTH))
            np.testing.assert_allclose(ours[:, beam], logits(whole)[0, used : used + 8], atol=2e-5)


def test_the_mixture_is_the_gated_sum_of_the_best_experts():
    experts = Experts(shaped(), 4, 2, "float32", nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)

    def plain(experts, x):
        gate = x @ experts.gate[...]
        weight = jax.nn.softmax(gate, where=gate >= jnp.sort(gate)[..., -2:-1])
        hidden = jax.nn.relu(jnp.einsum("ble,xef->blxf", x, experts.hidden_kernel[...]))
        return jnp.einsum("blx,blxf,xfe->ble", weight, hidden, experts.out_kernel[...]), weight

    def with_gradients(function):
        def total(*arguments):
            return jnp.sin(function(*arguments)[0]).sum()

        return jax.jit(lambda *a: (function(*a), jax.grad(total, (0, 1))(*a)))(experts, x)

    pairs = with_gradients(Experts.__call__), with_gradients(plain)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), *pairs)
    weight = np.array([[[1.0, 0], [0, 1]], [[1, 0], [0, 1]]])
    np.testing.assert_allclose(imbalance(weight, np.array([[1, 1], [1, 0]], bool)), [0, 1])


@pytest.mark.usefixtures("_optimised")
def test_tdmca_takes_three_times_the_length_in_unfused_tds_memory():
    shape = Architecture(vocab_size=4096, width=128, num_heads=2, mlp_width=512)

    def step_bytes(config, length):
        spec = DmcaSpec(shape, config, length)
        gradient = jax.grad(lambda x, batch: spec.bind(x).loss(batch, 0, NO_DROPOUT, False))
        lowered = jax.jit(gradient).lower(jax.eval_shape(spec.init), spec.largest_batch())
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert step_bytes(DmcaConfig("LM"), 11_000) < step_bytes(DmcaConfig("FF", unfused=True), 3666)
