"""Inputs for attention tests, and the comparison with the float64 equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bigbird_jax.attention import BlockPattern, FactorisedBias, RelativeBias, attend, reference

PATTERN = BlockPattern(block_size=4, num_window=3, num_global=2, num_extra=2)
BOTH_PATHS = pytest.mark.parametrize("fused", [True, False], ids=["native", "portable"])
GRAPHS = {
    "dense": {},
    "causal": {"causal": True},
    "random": {"pattern": PATTERN, "selector": "random"},
    "bayes": {"pattern": PATTERN, "selector": "bayes"},
}


def inputs(lengths, padded=None, heads=2, dim=4, seed=0):
    """q, k, v and the mask."""
    padded = padded or max(lengths)
    qkv = np.random.default_rng(seed).normal(size=(3, len(lengths), padded, heads, dim))
    return *qkv.astype(np.float32), np.arange(padded) < np.array(lengths)[:, None]


def make_bias(kind, length, heads=2, reach=6):
    rng = np.random.default_rng(1)
    if kind == "relative":
        return RelativeBias(jnp.asarray(rng.normal(size=(heads, 2 * reach + 1)), jnp.float32))
    if kind in ("full", "local"):
        u, v = jnp.asarray(rng.normal(size=(2, length, 3)), jnp.float32)
        return FactorisedBias(u, v, reach if kind == "local" else None)
    return None


def values_and_gradients(function, arguments, cotangent):
    def both(arguments, cotangent):
        output, pull_back, extra = jax.vjp(function, *arguments, has_aux=True)
        return (output, pull_back(cotangent)), extra

    return jax.device_get(jax.jit(both)(arguments, cotangent))


def assert_matches_reference(q, k, v, mask, bias, mixer, tolerance=1e-4, **options):
    """The float32 fast path against the dense float64 equation, in values and all gradients."""
    cotangent = np.random.default_rng(2).normal(size=q.shape).astype(q.dtype)

    def fast(q, k, v, bias):
        return attend(q, k, v, mask=mask, bias=bias, mixer=mixer, **options)

    got, extra = values_and_gradients(fast, (q, k, v, bias), cotangent)
    sees = reference.connections(mask, options.get("pattern"), extra, options.get("causal", False))

    def plain(q, k, v, bias):
        w = reference.bias_matrix(bias, mask.shape[1])
        k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
        return getattr(reference, mixer)(q, k, v, w, sees), None

    with jax.enable_x64():
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), ((q, k, v, bias), cotangent))
        wanted, _ = values_and_gradients(plain, *wide)
    assert wanted[0].dtype == np.float64
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert np.isfinite(a).all()
        np.testing.assert_allclose(a.astype(np.float64), b, atol=tolerance, rtol=tolerance)
