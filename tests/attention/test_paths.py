"""The paths that only some sizes, transformations and devices take."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bigbird_jax.attention import BlockPattern, FactorisedBias, attend, blocks, reference
from bigbird_jax.attention.api import attention_path
from bigbird_jax.attention.backends import cudnn
from examples.my_attention import softplus
from tests.attention.cases import (
    BOTH_PATHS,
    GRAPHS,
    PATTERN,
    assert_matches_reference,
    inputs,
    make_bias,
)

ON_A_GPU = jax.default_backend() == "gpu"


@pytest.fixture
def _gpu(monkeypatch):
    """The real device if there is one, and otherwise the same code through XLA."""
    monkeypatch.setenv("BIGBIRD_JAX_CUDA", "none")
    if not ON_A_GPU:
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(cudnn, "MOST_PROBLEMS", 50)
        fused = jax.nn.dot_product_attention

        def through_xla(*arrays, implementation, **options):
            # In float32, since a CPU cannot take every 16-bit product.
            return fused(*(x.astype("float32") for x in arrays), **options).astype(arrays[0].dtype)

        monkeypatch.setattr(jax.nn, "dot_product_attention", through_xla)
    yield
    jax.clear_caches()


@pytest.mark.parametrize("mixer", ["softmax", "aft"])
def test_rows_taken_in_chunks_match_the_equation(mixer, monkeypatch):
    monkeypatch.setattr(blocks, "LOGITS_AT_ONCE", 150)
    q, k, v, mask = inputs((53, 20))
    assert_matches_reference(
        q, k, v, mask, make_bias("relative", 0), mixer, fused=False, **GRAPHS["bayes"]
    )


@BOTH_PATHS
def test_the_kernel_takes_forward_mode_second_derivatives_vmap_and_remat(fused):
    q, k, v, mask = inputs((40,))
    result = attend(q, k, v, pattern=PATTERN)
    sees = reference.connections(mask, PATTERN, np.asarray(result.extra))

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(function):
        gradient = jax.grad(lambda k: (function(k) ** 2).sum())
        return (
            jax.jvp(function, (k,), (v,))[1],
            jax.jvp(gradient, (k,), (v,))[1],
            jax.grad(lambda k: (gradient(k) * v).sum())(k),
            jax.vmap(gradient)(jnp.stack([k, q])),
            jax.vmap(lambda x: jax.jvp(function, (k,), (x,))[1])(jnp.stack([v, q])),
            jax.grad(lambda k: jax.vmap(jax.checkpoint(function))(jnp.stack([k, 2 * k])).std())(k),
        )

    got = derivatives(lambda k: attend(q, k, v, pattern=PATTERN, fused=fused).output)
    wanted = derivatives(lambda k: reference.softmax(q, k, v, 0, sees))
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("mixer", "graph"), [("softmax", "bayes"), ("aft", "random")])
def test_the_search_and_the_remainder_have_the_portable_paths_derivatives(mixer, graph):
    q, k, v, _ = inputs((40,), heads=1)

    def derivatives(fused):
        def loss(k, scale):
            options = {"mixer": mixer, "remainder": True, "fused": fused, **GRAPHS[graph]}
            return (attend(q, k, v, scale=scale, **options).output ** 2).sum()

        forward = jax.jvp(loss, (k, 0.7), (v, 1.0))
        return forward, jax.vmap(jax.grad(loss, (0, 1)), (0, None))(jnp.stack([k, q]), 0.7)

    got, wanted = (
        jax.tree.leaves(jax.jit(derivatives, static_argnums=0)(x)) for x in (True, False)
    )
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(ON_A_GPU, reason="the native kernels are for CPUs")
def test_the_path_that_is_reported_is_the_one_that_runs():
    q, k, v, _ = inputs((40,))
    for path, dtype, options in [
        ("native", "float32", {}),
        ("native", "bfloat16", {"pattern": PATTERN, "mixer": "aft", "remainder": True}),
        ("native", "float32", {"pattern": PATTERN, "causal": True}),
        ("portable", "float32", {"fused": False}),
        ("portable", "float64", {}),
        ("portable", "float32", {"mixer": softplus}),
        ("native", "float32", {"mixer": "aft", "causal": True}),
        ("portable", "float32", {"bias": make_bias("full", 40)}),
    ]:
        kind = {"bias": FactorisedBias} if "bias" in options else {}
        with jax.enable_x64(dtype == "float64"):
            assert attention_path(dtype, 4, **options | kind) == path
            arrays = (jnp.asarray(x, dtype) for x in (q, k, v))
            program = jax.jit(functools.partial(attend, **options)).lower(*arrays)
        assert ("@bigbird_jax_" in program.as_text()) == (path == "native")


@BOTH_PATHS
@pytest.mark.parametrize("graph", ["dense", "random"])
def test_a_shared_bias_gets_its_gradient_inside_a_users_shard_map(graph, fused):
    (*qkv, _), bias = inputs((24,)), make_bias("relative", 0)
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "batch"), jax.sharding.PartitionSpec

    def plain(qkv, bias):
        return attend(*qkv, bias=bias, fused=fused, **GRAPHS[graph]).output

    def gradient(function):
        return jax.jit(jax.grad(lambda bias: (function(qkv, bias) ** 2).sum()))(bias).table

    split = spec("batch")
    sharded = jax.shard_map(plain, mesh=mesh, in_specs=(split, spec()), out_specs=split)
    np.testing.assert_allclose(gradient(sharded), gradient(plain), atol=1e-5)


@pytest.mark.usefixtures("_gpu")
@pytest.mark.parametrize(
    ("graph", "bias", "dtype"),
    [
        ("dense", None, "float16"),
        ("causal", "relative", "bfloat16"),
        ("random", None, "bfloat16"),
        ("bayes", "relative", "float16"),
        *[("dense", "relative", "bfloat16"), ("random", "relative", "bfloat16")] * ON_A_GPU,
    ],
)
def test_the_fused_path_matches_the_equation(graph, bias, dtype):
    options = GRAPHS[graph] | ({"pattern": BlockPattern(8)} if "pattern" in GRAPHS[graph] else {})
    *qkv, mask = inputs((107, 62, 0), dim=16)
    mask[1, :5] = mask[1, 30:33] = False
    assert attention_path(dtype, 16, options.get("pattern")) == "cudnn"
    low = (jnp.asarray(x, dtype) for x in qkv)
    tolerance = 0.01 if dtype == "float16" else 0.08
    assert_matches_reference(*low, mask, make_bias(bias, 0), "softmax", tolerance, **options)


def test_cudnn_is_given_no_huge_bias_and_not_trusted_with_hidden_keys_gradients(monkeypatch):
    def careless(q, k, v, bias=None, **options):
        assert bias is None or bias.min() == -(2.0**41)
        return q + (k + v).sum(1, keepdims=True)

    monkeypatch.setattr(jax.nn, "dot_product_attention", careless)
    x, bias = jnp.ones((1, 4, 8)), jnp.array([[[0, 0, 0, -jnp.inf]]])
    cudnn._attend("bfloat16", x, x, x, jnp.tile(bias, (1, 4, 1)))
    for gradient in cudnn.backward("bfloat16")(x, x, x, bias, x)[1:3]:
        np.testing.assert_array_equal(gradient[0, :, 0], [4, 4, 4, 0])


@pytest.mark.usefixtures("_gpu")
def test_only_softmax_of_16_bits_is_fused():
    assert attention_path("bfloat16", 16, PATTERN) == "cudnn"
    for options in (
        {"mixer": "aft"},
        {"remainder": True},
        {"fused": False},
        {"selector": "huggingface"},
    ):
        assert attention_path("bfloat16", 16, PATTERN, **options) == "portable"
    assert attention_path("float32", 16) == attention_path("bfloat16", 12) == "portable"


@pytest.mark.usefixtures("_gpu")
@pytest.mark.parametrize(("dim", "fault"), [(24, "wrong"), (32, "missing")])
def test_a_fused_kernel_that_fails_its_check_gives_way_with_a_warning(dim, fault, monkeypatch):
    fused = jax.nn.dot_product_attention

    def faulty(*arguments, **options):
        if fault == "missing":
            raise RuntimeError("cuDNN is missing")
        return 1.2 * fused(*arguments, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", faulty)
    q, k, v = (jnp.asarray(x, jnp.bfloat16) for x in inputs((20,), dim=dim)[:3])
    with pytest.warns(UserWarning, match="portable path runs instead.*(away from|is missing)"):
        got = jax.jit(attend)(q, k, v).output
    np.testing.assert_array_equal(got, attend(q, k, v, fused=False).output)
    assert attention_path("bfloat16", dim) == "portable"


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("mixer", ["softmax", "aft"])
def test_every_graph_lowers_for_accelerators(platform, mixer, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    x, bias = jax.ShapeDtypeStruct((2, 96, 2, 8), jnp.float32), make_bias("relative", 0)

    def loss(q, k, v):
        each = (attend(q, k, v, mixer=mixer, bias=bias, **options) for options in GRAPHS.values())
        return sum(result.output.sum() for result in each)

    program = (
        jax.jit(jax.grad(loss, (0, 1, 2))).trace(x, x, x).lower(lowering_platforms=(platform,))
    )
    assert "dot_general" in program.as_text()
    assert "lapack" not in program.as_text()
