import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bigbird_jax.attention import attend, reference
from examples.my_attention import softplus
from tests.attention.cases import PATTERN, inputs, make_bias, values_and_gradients

SELECTORS = pytest.mark.parametrize("selector", ["random", "bayes"])


@SELECTORS
def test_softmaxs_remainder_matches_the_equation_whatever_the_padding(selector):
    length, bias = 50, make_bias("relative", 0, heads=1, reach=3)
    q, k, v, mask = inputs((length,), padded=61, heads=1)
    cotangent = np.random.default_rng(2).normal(size=q.shape).astype(np.float32)
    options = {"pattern": PATTERN, "selector": selector, "mask": mask, "remainder": True}
    got, extra = values_and_gradients(
        lambda q, k, v, bias: attend(q, k, v, bias=bias, **options), (q, k, v, bias), cotangent
    )
    sees = reference.block_graph(PATTERN, 13, extra[0, 0, :13])
    assert not sees.all()

    def plain(q, k, v, bias):
        w = reference.bias_matrix(bias, length)[0]
        y = reference.softmax_remainder(*(x[0, :length, 0] for x in (q, k, v)), w, sees, 4)
        return jnp.zeros_like(q).at[0, :length, 0].set(y), None

    with jax.enable_x64():
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), ((q, k, v, bias), cotangent))
        wanted, _ = values_and_gradients(plain, *wide)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


@SELECTORS
def test_afts_remainder_restores_dense_aft_where_the_bias_is_constant(selector):
    q, k, v, mask = inputs((61, 42, 0))
    arguments = q, 5 * k, v, make_bias("relative", 0, reach=3)

    def under(**options):
        def function(q, k, v, bias):
            return attend(q, k, v, mask=mask, bias=bias, mixer="aft", **options)

        return jax.tree.leaves(values_and_gradients(function, arguments, v)[0])

    sparse = under(pattern=PATTERN, selector=selector, remainder=True)
    for a, b in zip(sparse, under(), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_the_remainder_is_exact_when_all_queries_are_alike():
    q, k, v, mask = inputs((70, 45))
    q[:] = 3 * q[:, :1]
    full = attend(q, k, v, mask=mask).output
    without, with_it = (
        attend(q, k, v, mask=mask, pattern=PATTERN, remainder=x).output for x in (False, True)
    )
    np.testing.assert_allclose(with_it, full, atol=1e-5)
    assert abs(without - full).max() > 0.1


def test_a_users_mixer_gets_each_blocks_mean_as_its_stand_in():
    q, k, v, _ = inputs((48,), heads=1)
    result = attend(q, k, v, pattern=PATTERN, mixer=softplus, remainder=True, scale=1)
    sees = reference.block_graph(PATTERN, 12, np.asarray(result.extra[0, 0]))[5]
    keys, values = (
        np.concatenate([x[sees].reshape(-1, 4), x[~sees].mean(1)])
        for x in (k.reshape(12, 4, 4), v.reshape(12, 4, 4))
    )
    weight = np.logaddexp(
        0, keys @ q[0, 21, 0] + np.log(4) * (np.arange(len(keys)) >= 4 * sees.sum())
    )
    np.testing.assert_allclose(result.output[0, 21, 0], weight @ values / weight.sum(), atol=1e-5)


def test_padded_blocks_have_no_stand_in_under_hugging_faces_graph():
    q, k, v, mask = inputs((45,), padded=80, heads=1)
    options = {"pattern": PATTERN, "selector": "huggingface_padded", "remainder": True}
    output = attend(q, k, np.ones_like(v), mask=mask, **options).output
    np.testing.assert_allclose(output[mask], 1, atol=1e-5)
