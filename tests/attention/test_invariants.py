import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs

from bigbird_jax.attention import BlockPattern, RelativeBias, attend
from bigbird_jax.runtime.errors import UserError
from tests.attention.cases import BOTH_PATHS, GRAPHS, PATTERN, inputs, make_bias

MIXERS = pytest.mark.parametrize("mixer", ["softmax", "aft"])


@MIXERS
@pytest.mark.parametrize("graph", GRAPHS)
def test_a_document_does_not_depend_on_padding_or_neighbours(mixer, graph):
    options = {"mixer": mixer, "bias": make_bias("relative", 0), **GRAPHS[graph]}
    *qkv, mask = inputs((70, 45))
    alone = attend(*(x[1:, :45] for x in qkv), **options)
    for x in qkv:
        x[1, 45:] = np.nan
    together = attend(*qkv, mask=mask, **options)
    np.testing.assert_allclose(together.output[1, :45], alone.output[0], atol=1e-5)
    np.testing.assert_array_equal(together.extra[1, :, :12], alone.extra[0])
    np.testing.assert_array_equal(together.output[1, 45:], 0)


@pytest.mark.parametrize(
    ("mixer", "bias"),
    [("softmax", "relative"), ("aft", "relative"), ("aft", "full"), ("aft", None)],
)
@BOTH_PATHS
def test_causal_attention_cannot_see_the_future(mixer, bias, fused):
    q, k, v, _ = inputs((60,))
    options = {"mixer": mixer, "bias": make_bias(bias, 60), "causal": True, "fused": fused}
    before = attend(q, k, v, **options).output
    for cut in (1, 16, 21, 59):
        change = 1e4 * (np.arange(60) >= cut)[:, None, None].astype(np.float32)
        after = attend(q, k + change, v + change, **options).output
        np.testing.assert_array_equal(after[:, :cut], before[:, :cut])
        assert not np.allclose(after[:, cut:], before[:, cut:])


@pytest.mark.parametrize("selector", ["random", "bayes"])
def test_a_document_too_short_for_the_pattern_is_fully_connected(selector):
    q, k, v, mask = inputs((24, 9), padded=60)
    sparse = attend(q, k, v, mask=mask, pattern=PATTERN, selector=selector)
    np.testing.assert_allclose(sparse.output, attend(q, k, v, mask=mask).output, atol=1e-5)


def largest_array(jaxpr):
    sizes = [math.prod(v.aval.shape) for equation in jaxpr.eqns for v in equation.outvars]
    return max([0, *sizes, *map(largest_array, subjaxprs(jaxpr))])


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(
    ("mixer", "bias"),
    [
        ("softmax", "relative"),
        ("aft", "relative"),
        ("aft", "full"),
        ("aft", "local"),
        ("aft", None),
    ],
)
def test_no_array_is_length_by_length_forward_or_backward(mixer, bias, graph):
    length, options = 8192, dict(GRAPHS[graph])
    if "pattern" in options:
        options["pattern"] = BlockPattern()
    x = jax.ShapeDtypeStruct((1, length, 1, 16), jnp.float32)

    def loss(q, k, v, bias):
        both = (attend(q, k, v, mixer=mixer, bias=bias, fused=x, **options) for x in (True, False))
        return sum(result.output.sum() for result in both)

    program = jax.make_jaxpr(jax.grad(loss, (0, 1, 2, 3)))(x, x, x, make_bias(bias, length, 1, 91))
    assert 16 * length <= largest_array(program.jaxpr) <= length * length // 8


def test_the_size_check_would_see_a_length_by_length_array():
    x = jax.ShapeDtypeStruct((1, 1024, 1, 16), jnp.float32)
    program = jax.make_jaxpr(jax.jit(jax.nn.dot_product_attention))(x, x, x)
    assert largest_array(program.jaxpr) >= 1024 * 1024


def test_half_precision_inputs_keep_their_type():
    q, k, v, _ = inputs((40,))
    low = attend(*(jnp.asarray(x, jnp.bfloat16) for x in (q, k, v)), pattern=PATTERN).output
    assert low.dtype == jnp.bfloat16
    np.testing.assert_allclose(
        low.astype(float), attend(q, k, v, pattern=PATTERN).output, atol=0.03
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": PATTERN, "cross": True}, "only to self-attention"),
        ({"pattern": PATTERN, "causal": True, "selector": "huggingface"}, "bidirectional"),
        ({"pattern": PATTERN, "causal": True, "remainder": True}, "prefill=True"),
        ({"pattern": PATTERN, "remainder": True, "mask": np.tri(8)[None, None]}, "whole blocks"),
        ({"mixer": "aft", "cross": True}, "same sequence"),
        ({"mask": np.ones((1, 5))}, "mask must be"),
        ({"bias": RelativeBias(np.zeros((1, 3)))}, "heads"),
        ({"bias": make_bias("full", 4)}, "too few"),
        ({"pattern": PATTERN, "selector": lambda head: jnp.zeros(3)}, "must return integers"),
    ],
)
def test_senseless_arguments_are_refused(options, message):
    q, k, v, _ = inputs((8,))
    with pytest.raises(ValueError, match=message):
        attend(q, k, v, **options)


def test_arguments_of_the_wrong_kind_are_refused():
    q, k, v, _ = inputs((8,))
    with pytest.raises(TypeError, match="floats, not int32"):
        attend(q.astype(np.int32), k, v)
    with pytest.raises(TypeError, match="BlockPattern"):
        attend(q, k, v, pattern=64)
    with pytest.raises(TypeError, match="RelativeBias"):
        attend(q, k, v, bias=np.zeros((2, 8, 8)))


def test_a_mistyped_name_gets_the_nearest():
    q, k, v, _ = inputs((8,))
    with pytest.raises(UserError, match="Did you mean bayes"):
        attend(q, k, v, pattern=PATTERN, selector="bays")
