"""The CUDA kernels, on random shapes, masks and block lists, against the equations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bigbird_jax.attention import BlockPattern, attend
from bigbird_jax.attention.backends.gpu import BACKENDS, passes
from bigbird_jax.attention.backends.portable import PORTABLE
from bigbird_jax.attention.bias import RelativeBias
from tests.attention.cases import inputs, make_bias
from tests.attention.native.test_kernels import in_float64, random_case, times_seen, with_gradients

(CUDA,) = BACKENDS
# Both types, and both layouts of shared memory. 72 is no multiple of a product's 16 channels.
HEAD_DIMS = {"bfloat16": 64, "float16": 72}
SEEDS = {"bfloat16": (10, 28, 61), "float16": (13, 31, 40, 45)}


@functools.cache
def case(dtype, seed):
    """A case of the CPU's kernels, with this build's head size and numbers that 16 bits hold."""
    problem, blocks, cotangent = random_case("softmax", seed)
    rng, head_dim = np.random.default_rng(seed), HEAD_DIMS[dtype]

    def like(x):
        numbers = rng.normal(size=(*x.shape[:3], head_dim)) + 0 * x[..., :1]
        return numbers.astype(jnp.dtype(dtype)).astype(np.float32)

    qkv = {name: like(getattr(problem, name)) for name in "qkv"}
    problem = dataclasses.replace(problem, **qkv, scale=head_dim**-0.5, precision=dtype)
    return problem, blocks, like(cotangent)


def assert_within_rounding(got, wanted, problem, message=""):
    step = float(jnp.finfo(problem.precision).eps)
    for a, b in zip(got, wanted, strict=True):
        allowed = 2 * step * max(abs(b).max(), 1)
        if isinstance(problem.bias, RelativeBias) and b.shape[-2:] == problem.bias.table.shape:
            # An entry of the table sums the rounding of all a head's outputs, each with a new sign.
            allowed += step / 2 * np.sqrt(problem.q.size / problem.num_heads)
        np.testing.assert_allclose(a, b, atol=allowed, err_msg=message)


@pytest.fixture
def _short_parts(monkeypatch):
    """So that these few blocks are computed in parts, as a long document's are."""
    monkeypatch.setattr(passes, "PART_SIZE", 2)


@pytest.mark.usefixtures("_short_parts")
@pytest.mark.parametrize("dtype", SEEDS)
def test_values_and_gradients_match_the_equation(dtype):
    for seed in SEEDS[dtype]:
        problem, blocks, cotangent = case(dtype, seed)
        output = functools.partial(CUDA.output, blocks=blocks, known=None)
        got = with_gradients(output, problem, cotangent)
        wanted = in_float64("softmax", problem, blocks, cotangent)
        assert_within_rounding(got, wanted, problem, f"seed {seed}")


def global_rows(x, blocks):
    """Those of the first document, if its bias has a gradient for them to add to."""
    rows = blocks.global_rows_BxG[0] if blocks and isinstance(x.bias, RelativeBias) else []
    return [row for row in rows if 0 <= row < x.num_blocks]


FEATURES = (
    lambda x, blocks: x.causal and blocks,
    lambda x, blocks: x.causal and not blocks and x.q.shape[1] > 64,
    lambda x, blocks: x.pairs is not None and blocks,
    lambda x, blocks: x.q.shape[1] != x.k.shape[1],
    lambda x, blocks: x.q.shape[2] != x.k.shape[2] and blocks,
    lambda x, blocks: x.start_B is not None and (x.start_B % x.block_size).any(),
    lambda x, blocks: 64 < x.block_size < x.q.shape[1] and blocks,
    lambda x, blocks: times_seen(x, blocks).max() > 1,
    lambda x, blocks: global_rows(x, blocks) and x.num_blocks > 2,
    lambda x, blocks: len(set(global_rows(x, blocks))) < len(global_rows(x, blocks)),
    lambda x, blocks: isinstance(x.bias, RelativeBias) and 0 < x.bias.reach < x.q.shape[1] - 130,
)


def test_the_random_cases_reach_every_feature():
    cases = [case(dtype, seed)[:2] for dtype in SEEDS for seed in SEEDS[dtype]]
    live = [x for x in cases if times_seen(*x).any()]
    assert all(any(feature(*x) for x in live) for feature in FEATURES)


def test_the_log_sum_exp_has_its_gradient_under_vmap():
    problem, blocks, _ = jax.device_put(case("float16", 10))
    real = problem.to_blocks(jnp.ones((*problem.q.shape[:3], 1))) > 0
    keys = jnp.stack([problem.k, -problem.k])

    def results(backend):
        def loss(k, bias):
            partial = backend.partial(dataclasses.replace(problem, k=k, bias=bias), blocks, None)
            log_weight = jnp.where(real & (partial.log_weight() > -1e29), partial.log_weight(), 0)
            return log_weight.sum() + jnp.where(real, partial.output(), 0).sum() / 8, log_weight

        both = jax.vmap(jax.grad(loss, (0, 1), has_aux=True), (0, None))
        return jax.device_get(jax.tree.leaves(jax.jit(both)(keys, problem.bias)))

    assert_within_rounding(results(CUDA), results(PORTABLE), problem)


@pytest.mark.usefixtures("_short_parts")
def test_a_selector_sees_each_listed_blocks_log_sum_exp(monkeypatch):
    monkeypatch.setattr("bigbird_jax.attention.backends.gpu._passes_check", lambda *_: True)
    *qkv, mask = inputs((530,), padded=560, dim=64)
    q, k, v = (jnp.asarray(x, jnp.bfloat16) for x in qkv)
    mask[0, :9] = mask[0, 100:170] = False

    def view(fused):
        seen = []

        def spy(head):
            assert head.backend.name == ("cuda" if fused else "portable")
            rows, columns = jnp.array([1, 6]), jnp.array([[0, -1, 5], [6, 1, 3]])
            found = head.backend.observe(head, rows, columns)
            real = head.mask[rows][:, :, None]
            logs = (found.cells.log(), real[:, None]), (found.weight.log(), real)
            jax.debug.callback(
                lambda *x: seen.extend(x), found.share_RxM, *(jnp.where(y, x, 0) for x, y in logs)
            )
            return head.best(jnp.zeros(()))

        options = {"mask": mask, "bias": make_bias("relative", 0, reach=90), "selector": spy}
        attend(q, k, v, pattern=BlockPattern(80), fused=fused, **options).extra.block_until_ready()
        jax.effects_barrier()
        return jax.device_get(seen)

    got = view(fused=True)
    assert len(got) == 6
    for a, b in zip(got, view(fused=False), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-4)
