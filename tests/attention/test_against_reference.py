import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_jax.attention import BlockPattern, RelativeBias, attend, reference
from tests.attention.cases import BOTH_PATHS, GRAPHS, assert_matches_reference, inputs, make_bias


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(
    ("mixer", "bias", "fused"),
    [
        *itertools.product(["softmax", "aft"], [None, "relative"], [True, False]),
        ("aft", "full", False),
        ("aft", "local", False),
    ],
)
def test_values_and_gradients_match_the_equation(mixer, bias, graph, fused):
    # Dense paths work in chunks of up to 256 tokens, so they need longer inputs to use several.
    lengths = (43, 22, 0) if "pattern" in GRAPHS[graph] else (275, 70, 0)
    q, k, v, mask = inputs(lengths)
    options = {**GRAPHS[graph], "fused": fused}
    assert_matches_reference(q, k, v, mask, make_bias(bias, lengths[0]), mixer, **options)


@pytest.mark.parametrize("graph", GRAPHS)
@BOTH_PATHS
def test_aft_is_right_with_keys_of_ten_thousand(graph, fused):
    q, k, v, mask = inputs((150, 81))
    k += np.random.default_rng(3).choice([-1e4, 1e4], k.shape, p=[0.97, 0.03]).astype(np.float32)
    assert_matches_reference(
        q, k, v, mask, make_bias("relative", 150), "aft", fused=fused, **GRAPHS[graph]
    )


@pytest.mark.parametrize("graph", GRAPHS)
@BOTH_PATHS
def test_aft_is_right_with_a_bias_as_large_as_t5s(graph, fused):
    q, k, v, mask = inputs((150, 81))
    table = np.random.default_rng(4).uniform(-20, 48, (2, 41)).astype(np.float32)
    bias = RelativeBias(jax.numpy.asarray(table))
    assert_matches_reference(q, 5 * k, v, mask, bias, "aft", fused=fused, **GRAPHS[graph])


@pytest.mark.parametrize("mixer", ["softmax", "aft"])
def test_the_accelerator_path_matches_the_equation(mixer, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    q, k, v, mask = inputs((41, 20))
    assert_matches_reference(q, k, v, mask, make_bias("relative", 41), mixer, **GRAPHS["bayes"])


@pytest.mark.slow
@settings(max_examples=12)
@given(
    pattern=st.builds(
        BlockPattern, st.integers(1, 7), st.sampled_from([1, 3, 5]), *[st.integers(0, 4)] * 2
    ),
    lengths=st.tuples(st.integers(1, 50), st.integers(0, 50)),
    mixer=st.sampled_from(["softmax", "aft"]),
    selector=st.sampled_from(["random", "bayes"]),
    reach=st.integers(0, 12),
    fused=st.booleans(),
)
def test_any_pattern_at_any_length_matches_the_equation(
    pattern, lengths, mixer, selector, reach, fused
):
    q, k, v, mask = inputs(lengths)
    bias = make_bias("relative", max(lengths), reach=reach)
    assert_matches_reference(
        q, k, v, mask, bias, mixer, pattern=pattern, selector=selector, fused=fused
    )


@BOTH_PATHS
def test_cross_attention_matches_jax(fused):
    q, k, v, mask = inputs((30, 11))
    wanted = jax.nn.dot_product_attention(q[:, :7], k, v, mask=mask[:, None, None])
    np.testing.assert_allclose(
        attend(q[:, :7], k, v, mask=mask, fused=fused).output, wanted, atol=1e-5
    )


def test_the_reference_graph_is_the_one_in_the_docs():
    picks = np.full((7, 1), -1)
    picks[2] = 4
    sees = reference.block_graph(BlockPattern(1, 3, 2, 1), 6, picks)
    assert ["".join(".#"[int(x)] for x in row) for row in sees] == [
        "######.",
        "###..#.",
        "######.",
        "#.####.",
        "#..###.",
        "######.",
        ".......",
    ]
