"""`attend` as a user's own model calls it: any mask, grouped heads, causal graphs and Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from bigbird_jax.attention import BlockPattern, RelativeBias, attend, attention_fn, reference
from bigbird_jax.attention.selectors import SELECTORS, published
from examples.my_attention import pooled, softplus
from tests.attention.cases import (
    BOTH_PATHS,
    GRAPHS,
    PATTERN,
    assert_matches_reference,
    inputs,
    make_bias,
)

MIXERS = pytest.mark.parametrize("mixer", ["softmax", "aft"])


@BOTH_PATHS
@MIXERS
@pytest.mark.parametrize("graph", ["random", "causal random"])
def test_any_mask_and_grouped_heads_match_the_equation(graph, mixer, fused):
    q, k, v, mask = inputs((70, 61, 70), heads=4)
    mask[0, :18] = mask[1, 20:33] = False
    mask[2] = np.random.default_rng(0).random(70) < 0.3
    options = {"pattern": PATTERN, "causal": "causal" in graph, "fused": fused}
    bias = make_bias("relative", 0, heads=4)
    assert_matches_reference(q, k[:, :, :2], v[:, :, :2], mask, bias, mixer, **options)


@pytest.mark.parametrize(
    ("mixer", "selector", "fused"),
    [("softmax", "bayes", True), ("aft", "random", True), ("softmax", "quest", False)],
)
def test_left_padding_changes_neither_the_output_nor_the_picks(mixer, selector, fused):
    *qkv, _ = inputs((45, 45))
    options = {"pattern": PATTERN, "mixer": mixer, "selector": selector, "fused": fused}
    options |= {"bias": make_bias("relative", 0), "remainder": True}
    alone = attend(*qkv, **options)
    padded = np.full((3, 2, 70, 2, 4), np.nan, np.float32)
    padded[:, 0, 25:], padded[:, 1, 8:53] = np.swapaxes(qkv, 0, 1)
    got = attend(*padded, mask=np.isfinite(padded[0, :, :, 0, 0]), **options)
    for b, start in enumerate((25, 8)):
        np.testing.assert_allclose(got.output[b, start : start + 45], alone.output[b], atol=1e-5)
        np.testing.assert_array_equal(got.output[b, :start], 0)
        wanted = np.where(alone.extra[b] < 0, -1, alone.extra[b] + start // 4)
        np.testing.assert_array_equal(got.extra[b, :, start // 4 :][:, :12], wanted)


def test_a_factorised_bias_keeps_its_positions_under_left_padding():
    q, k, v, mask = inputs((61,))
    mask[0, :23] = False
    assert_matches_reference(q, k, v, mask, make_bias("full", 61), "aft", pattern=PATTERN)


@pytest.mark.parametrize("hidden", [-np.inf, -1e9, -10_000])
def test_an_additive_mask_is_refused_by_name(hidden):
    q, k, v, mask = inputs((8, 5))
    for additive in (np.where(mask, 0, hidden), np.zeros(mask.shape)):
        with pytest.raises(ValueError, match="additive mask"):
            attend(q, k, v, mask=additive)


def test_under_jit_an_additive_mask_is_refused_and_ones_and_zeros_work():
    q, k, v, mask = inputs((8, 5))
    output = jax.jit(lambda mask: attend(q, k, v, mask=mask).output)
    np.testing.assert_array_equal(output(mask.astype(np.float32)), output(mask))
    np.testing.assert_array_equal(output(mask.astype(np.int32)), output(mask))
    for hidden in (-1e9, -10_000):
        with pytest.raises(Exception, match="additive mask"):
            jax.device_get(output(np.where(mask, 0, hidden)))


def test_a_triangular_mask_gets_a_warning_where_the_picks_would_read_past_it(recwarn):
    q, k, v, _ = inputs((40,))
    triangle = np.tri(40, dtype=bool)[None, None]
    for selector, mask in (("pooled", triangle), ("random", triangle), ("pooled", ~triangle)):
        attend(q, k, v, pattern=PATTERN, selector=selector, mask=mask)
    jax.effects_barrier()
    assert ["Pass causal=True" in str(x.message) for x in recwarn] == [True]


CAUSAL_SELECTORS = {name: x for name, x in SELECTORS.items() if not published.breaks_rules(x)}


@pytest.mark.parametrize(
    ("selector", "mixer"),
    [
        *(pytest.param(x, "softmax", id=name) for name, x in CAUSAL_SELECTORS.items()),
        ("prior", "aft"),
        (pooled, softplus),
    ],
)
def test_under_a_causal_graph_nothing_depends_on_a_later_token(selector, mixer):
    q, k, v, mask = inputs((50,))
    mask[0, :3] = mask[0, 23] = False
    options = {"pattern": PATTERN, "selector": selector, "mixer": mixer, "causal": True}
    before = attend(q, k, v, mask=mask, **options)
    for cut in (9, 25, 26, 39, 49):
        noise = 9 * np.random.default_rng(cut).normal(size=(3, *q.shape)).astype(np.float32)
        noise[:, :, :cut] = 0
        after = attend(*(np.stack([q, k, v]) + noise), mask=mask, **options).output
        np.testing.assert_array_equal(after[:, :cut], before.output[:, :cut])
        assert not np.allclose(after[:, cut:], before.output[:, cut:])
    assert (before.extra < np.arange(13)[:, None] - 1)[before.extra >= 0].all()
    if selector not in (SELECTORS["none"], SELECTORS["table"]):
        assert (before.extra[0, :, 5:12] >= 0).all()


@BOTH_PATHS
def test_in_a_prompt_picks_may_read_ahead_but_attention_stays_causal(fused):
    q, k, v, mask = inputs((80,), dim=8)
    # Only the row's last query seeks this block.
    q[:, 63] += 6
    k[:, 20:24] += 3
    options = {**GRAPHS["bayes"], "causal": True, "prefill": True, "fused": fused}
    assert (attend(q, k, v, **options).extra[0, :, 15] == 5).any(1).all()
    assert_matches_reference(q, k, v, mask, None, "softmax", **options)


def test_the_causal_reference_graph_is_the_one_in_the_docs():
    picks = np.full((6, 1), -1)
    picks[5] = 2
    sees = reference.block_graph(BlockPattern(1, 3, 2, 1), 6, picks, causal=True)
    drawn = ["".join(".#"[int(x)] for x in row) for row in sees]
    assert drawn == ["#.....", "##....", "###...", "#.##..", "#..##.", "#.#.##"]


@BOTH_PATHS
@MIXERS
@pytest.mark.parametrize("pattern", [None, PATTERN])
def test_a_mask_for_each_query_matches_the_equation(pattern, mixer, fused):
    q, k, v, real = inputs((50, 50))
    real[0, :6] = False
    segment = np.arange(50) // 21
    mask = real[:, None, :, None] & real[:, None, None] & (segment == segment[:, None])
    got = attend(q, k, v, mask=mask, pattern=pattern, mixer=mixer, fused=fused)
    sees = reference.connections(real, pattern, np.asarray(got.extra)) & mask
    wanted = getattr(reference, mixer)(q, k, v, jnp.zeros((1, 50, 50)), sees)
    np.testing.assert_allclose(got.output, wanted, atol=1e-5)


def module(**options):
    return nnx.MultiHeadAttention(4, 16, decode=False, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("masking", ["none", "padding", "keys", "causal", "is_causal", "both"])
def test_flaxs_module_gives_what_it_does_with_its_own_attention(masking):
    x = np.random.default_rng(0).normal(size=(2, 3, 30, 16)).astype(np.float32)
    real = np.broadcast_to(np.arange(30) >= np.array([0, 7, 12])[:, None], x.shape[:3])
    padding, causal = nnx.make_attention_mask(real, real), nnx.make_causal_mask(x[0, :1, :, 0])
    call = {
        "none": {},
        "padding": {"mask": padding},
        "keys": {"mask": real[..., None, None, :]},
        "causal": {"mask": jnp.broadcast_to(causal, padding.shape)},
        "is_causal": {"is_causal": True},
        "both": {"mask": nnx.combine_masks(padding, causal[None])},
    }[masking]

    @nnx.jit
    def output_and_gradient(layer):
        return layer(x, **call)[real], nnx.grad(lambda y: (y(x, **call)[real] ** 2).sum())(layer)

    wanted = output_and_gradient(module(num_kv_heads=2))
    # This window covers all 8 blocks only just, so the sparse path runs.
    for pattern in (None, BlockPattern(4, 5, 0, 5)):
        got = output_and_gradient(
            module(num_kv_heads=2, attention_fn=attention_fn(pattern=pattern))
        )
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
            np.testing.assert_allclose(a, b, atol=2e-4)


def test_what_attention_fn_cannot_do_is_refused():
    x = jnp.ones((1, 8, 16))
    with pytest.raises(TypeError, match="patern"):
        attention_fn(patern=PATTERN)
    with pytest.raises(ValueError, match="dropout_rate=0"):
        module(attention_fn=attention_fn(), dropout_rate=0.1, deterministic=False)(x)
    with pytest.raises(ValueError, match="sow_weights"):
        module(attention_fn=attention_fn())(x, sow_weights=True)
    with pytest.raises(ValueError, match="decode=True"):
        module(attention_fn=attention_fn(bias=make_bias("relative", 0, 4)))(x[:, :1], x)
    with pytest.raises(ValueError, match=r"mask\[:, None, None\]"):
        module(attention_fn=attention_fn())(jnp.ones((2, 8, 16)), mask=jnp.ones((2, 8), bool))


@BOTH_PATHS
@pytest.mark.parametrize("block_size", [50, 10**6])
def test_a_block_as_large_as_the_document_costs_what_dense_attention_does(block_size, fused):
    q, k, v, _ = inputs((100,))

    def compiled(pattern):
        function = jax.jit(lambda *x: attend(*x, pattern=pattern, selector="bayes", fused=fused)[0])
        return function.lower(q, k, v).compile()

    sparse, dense = compiled(BlockPattern(block_size)), compiled(None)
    assert sparse.cost_analysis().get("flops") == dense.cost_analysis().get("flops")
    assert sparse.memory_analysis().temp_size_in_bytes == dense.memory_analysis().temp_size_in_bytes
    np.testing.assert_array_equal(sparse(q, k, v), dense(q, k, v))


@BOTH_PATHS
def test_afts_gradient_is_finite_where_two_biases_differ_by_110(fused):
    k, v = (np.array(x, np.float32).reshape(1, 2, 1, 1) for x in ([200, 0], [1, 2]))
    bias = RelativeBias(np.array([[-55, -55, 55]], np.float32))
    assert_matches_reference(0 * v, k, v, np.ones((1, 2), bool), bias, "aft", fused=fused)


@BOTH_PATHS
@pytest.mark.parametrize("graph", ["dense", "causal", "random"])
def test_aft_is_right_for_any_bias_inside_its_clip(graph, fused):
    (q, k, v, mask), rng = inputs((150, 81), heads=8), np.random.default_rng(0)
    table = rng.choice([-57, -57, 57], (8, 13)) + rng.uniform(-1, 1, (8, 13))
    k += rng.choice([0, 0, 0, 0, 0, 0, 100, 115], k.shape).astype(np.float32)
    bias = RelativeBias(jnp.asarray(table, jnp.float32))
    assert_matches_reference(q, k, v, mask, bias, "aft", 2e-3, fused=fused, **GRAPHS[graph])
