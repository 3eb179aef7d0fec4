"""Every build of the kernels, on random shapes, masks and block lists, against the equations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bigbird_jax.attention import BlockPattern, RelativeBias, attend, graph, reference
from bigbird_jax.attention.backends import native
from bigbird_jax.attention.backends.portable import PORTABLE
from bigbird_jax.attention.bias import NoBias
from bigbird_jax.attention.mixers import MIXERS
from bigbird_jax.attention.problem import BlockList, Problem
from bigbird_jax.attention.selectors import SELECTORS
from tests.attention.cases import inputs, make_bias
from tests.attention.native.builds import BUILDS, USUAL, running_on

BACKENDS = dict(zip(("softmax", "aft"), native.BACKENDS, strict=True))
SEEDS = {"softmax": range(24), "aft": range(1, 21)}


@functools.cache
def random_case(mixer, seed):
    """A problem with NaN in its padding, its block list or None, and a gradient of its output."""
    rng = np.random.default_rng(seed)
    size, dim = rng.choice([1, 3, 8, 17, 64, 70, 150]), rng.choice([1, 5, 8, 16, 33, 64])
    batch, key_heads, group = rng.integers(1, 3, 3)
    heads, is_softmax, is_dense = key_heads * group, mixer == "softmax", seed % 4 == 0
    length = num_keys = rng.integers(1, min(200, 12 * size))
    if is_softmax and seed % 8 == 0:
        num_keys = rng.integers(1, 200)

    def random_mask(length):
        first, last = np.sort(rng.integers(-length, 2 * length, (2, batch, 1)), axis=0)
        inside = (np.arange(length) >= np.minimum(first, length // 2)) & (np.arange(length) <= last)
        return inside & (rng.random((batch, length)) < rng.choice([1, 1, 0.8]))

    def normal(mask, heads):
        x = rng.normal(size=(*mask.shape, heads, dim))
        return np.where(mask[:, :, None, None], x, np.nan).astype(np.float32)

    keys = random_mask(num_keys)
    queries = random_mask(length) if is_dense else keys
    table = rng.normal(size=(heads, 2 * rng.choice([0, 1, 5, 91]) + 1)).astype(np.float32)
    pairs = rng.random((rng.choice([1, batch]), rng.choice([1, heads]), length, num_keys)) < 0.7
    problem = Problem(
        *(normal(queries, heads), normal(keys, key_heads), normal(keys, key_heads)),
        bias=RelativeBias(table) if seed % 3 else NoBias(),
        query_mask_BxT=queries,
        key_mask_BxS=keys,
        pairs=pairs if is_softmax and seed % 5 == 0 else None,
        start_B=keys.argmax(1).astype(np.int32) if seed % 2 else None,
        mixer=MIXERS[mixer],
        scale=float(dim**-0.5) if is_softmax else 1.0,
        block_size=int(size),
        causal=bool(length == num_keys and rng.random() < 0.4),
        precision="float32",
    )
    count = problem.num_blocks
    choices = [*range(count), *range(count), -1, -5, count, 2**31 - 1, -(2**31)]
    blocks = BlockList(
        rng.choice(choices, (batch * heads, count, rng.integers(1, 6))).astype(np.int32),
        rng.choice(choices, (batch, rng.integers(3))).astype(np.int32),
    )
    return problem, None if is_dense else blocks, rng.normal(size=problem.q.shape).astype("f")


def times_seen(problem, blocks):
    """[B, H, T, S]: how often each query reads each key."""
    (batch, length, heads, _), num_keys = problem.q.shape, problem.k.shape[1]
    times = np.ones((batch, heads, length, num_keys), int)
    for b, h in np.ndindex(batch, heads) if blocks else ():
        start = 0 if problem.start_B is None else problem.start_B[b]
        block = np.maximum(np.arange(length) - start, 0) // problem.block_size
        times[b, h] = (blocks.columns_PxNxM[b * heads + h, block, :, None] == block).sum(1)
        times[b, h, np.isin(block, blocks.global_rows_BxG[b])] = 1
    times *= problem.query_mask_BxT[:, None, :, None] & problem.key_mask_BxS[:, None, None]
    times *= True if problem.pairs is None else problem.pairs
    return np.tril(times) if problem.causal else times


def with_gradients(function, problem, cotangent):
    def both(problem, cotangent):
        inputs, rest = problem.split()
        output, pull_back = jax.vjp(lambda x: function(rest.join(x)), inputs)
        return output, pull_back(cotangent)

    return jax.device_get(jax.tree.leaves(jax.jit(both)(problem, cotangent)))


@functools.cache
def by_the_equation(mixer, seed):
    return in_float64(mixer, *random_case(mixer, seed))


def in_float64(mixer, problem, blocks, cotangent):
    times = times_seen(problem, blocks)

    def plain(x):
        k, v = (y.repeat(x.num_heads // y.shape[2], axis=2) for y in (x.k, x.v))
        w = reference.bias_matrix(x.bias, max(times.shape[2:]))[:, : x.q.shape[1], : k.shape[1]]
        return getattr(reference, mixer)(x.q, k, v, w + np.log(np.maximum(times, 1)), times > 0)

    def widen(x):
        return np.nan_to_num(x.astype(np.float64)) if x.dtype == np.float32 else x

    with jax.enable_x64():
        return with_gradients(plain, *jax.tree.map(widen, (problem, cotangent)))


@pytest.mark.parametrize("mixer", SEEDS)
@pytest.mark.parametrize("build", BUILDS)
def test_values_and_gradients_match_the_equation(build, mixer):
    with running_on(build):
        for seed in SEEDS[mixer]:
            problem, blocks, cotangent = random_case(mixer, seed)
            output = functools.partial(BACKENDS[mixer].output, blocks=blocks, known=None)
            got = with_gradients(output, problem, cotangent)
            for a, b in zip(got, by_the_equation(mixer, seed), strict=True):
                np.testing.assert_allclose(a, b, atol=5e-5, rtol=5e-5, err_msg=f"seed {seed}")


@pytest.mark.parametrize("mixer", SEEDS)
def test_the_random_cases_reach_every_feature(mixer):
    cases = [random_case(mixer, seed) for seed in SEEDS[mixer]]
    live = [(x, blocks) for x, blocks, _ in cases if times_seen(x, blocks).any()]
    for feature in (
        lambda x, blocks: x.causal and blocks,
        lambda x, blocks: x.causal and not blocks,
        lambda x, blocks: mixer == "aft" or (x.pairs is not None and blocks),
        lambda x, blocks: mixer == "aft" or x.q.shape[1] != x.k.shape[1],
        lambda x, blocks: x.q.shape[2] != x.k.shape[2] and blocks,
        lambda x, blocks: x.start_B is not None and (x.start_B % x.block_size).any(),
        lambda x, blocks: 64 < x.block_size < x.q.shape[1] and blocks,
        lambda x, blocks: times_seen(x, blocks).max() > 1,
    ):
        assert any(feature(*case) for case in live)


def selector_view(mixer, fused):
    """All that a back end computes for a selector, for a padded head with grouped keys."""
    q, k, v, mask = inputs((150,), padded=171, heads=2, dim=19)
    mask[0, :9] = mask[0, 40:43] = mask[0, 86:110] = False
    seen = []

    def spy(head):
        backend, rows = head.backend, jnp.arange(len(head.mask))
        assert backend.name == ("native" if fused else "portable")
        first = backend.observe(head, rows, head.graph.fixed_NxM)
        picks = backend.random_blocks(head.key, head.graph.open_NxN, 2)
        second = backend.observe(head, rows, picks, first.weight, first.attended)
        across = backend.observe(head, head.graph.global_rows_G, None, first.weight)
        view = [picks, first.share_RxM, second.share_RxM, across.share_RxM]
        view += [jnp.where(head.mask[:, :, None], first.weight.log(), 0)]
        if mixer == "softmax":
            view += [jnp.where(head.mask[:, :, None], second.attended.output(), 0)]
            moments, real = backend.logit_moments(head), head.graph.real_N
            view += [jnp.where(real, x, 0) for x in moments]
        jax.debug.callback(lambda *x: seen.extend(x), *view, ordered=True)
        return picks

    options = {"mask": mask, "bias": make_bias("relative", 0, reach=15), "mixer": mixer}
    options |= {"pattern": BlockPattern(11, 3, 2, 2), "selector": spy, "remainder": True}
    seen.append(jax.device_get(attend(q, k[:, :, :1], v[:, :, :1], fused=fused, **options).output))
    jax.effects_barrier()
    return jax.device_get(seen)


@functools.cache
def portable_view(mixer):
    return selector_view(mixer, fused=False)


@pytest.mark.parametrize("mixer", SEEDS)
@pytest.mark.parametrize("build", BUILDS)
def test_what_selectors_see_and_the_remainder_match_the_portable_path(build, mixer):
    with running_on(build):
        got = selector_view(mixer, fused=True)
    assert len(got) > 10
    for a, b in zip(got, portable_view(mixer), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5, rtol=2e-5)


def test_each_listed_block_has_its_own_log_sum_exp_even_far_below_the_others():
    q, k, v, _ = inputs((560,), heads=1)
    q[..., 0], k[:, :80, :, 0] = 1, 300
    seen = []

    def spy(head):
        cells = head.backend.observe(head, jnp.array([2]), jnp.array([[0, -1, 5]])).cells
        jax.debug.callback(seen.append, cells.log()[0, :, :, 0])
        return head.best(0)

    attend(q, k, v, pattern=BlockPattern(80), selector=spy, scale=1).output.block_until_ready()
    jax.effects_barrier()
    logits = (q[0, 160:240, 0] @ k[0, :, 0].T).reshape(80, 7, 80)
    wanted = jax.nn.logsumexp(logits, axis=2).T
    np.testing.assert_allclose(seen[0][::2], wanted[::5], rtol=1e-5)
    assert (seen[0][1] < -1e29).all()


@pytest.mark.parametrize("build", BUILDS)
def test_picks_are_exactly_those_of_the_portable_path(build):
    rng, backend = np.random.default_rng(0), BACKENDS["softmax"]
    with running_on(build):
        for columns, count in ((1, 3), (37, 27), (300, 4)):
            is_open = rng.random((columns, columns)) < rng.random((columns, 1))
            scores = rng.choice([np.nan, np.inf, -np.inf, *rng.normal(size=40)], is_open.shape)
            got = backend.best_blocks(scores, is_open, count)
            np.testing.assert_array_equal(got, graph.best_blocks(scores, is_open, count))
            draw = jax.random.key(columns), is_open, count
            np.testing.assert_array_equal(backend.random_blocks(*draw), portable_draws(*draw))


portable_draws = jax.jit(PORTABLE.random_blocks, static_argnums=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"pattern": BlockPattern(70, 1, 1, 2), "selector": "huggingface_padded"},
        {"pattern": BlockPattern(8), "selector": "bayes", "remainder": True},
        {"pattern": BlockPattern(8), "mixer": "aft"},
    ],
    ids=["dense", "repeated blocks", "bayes", "aft"],
)
def test_the_bits_do_not_depend_on_the_number_of_threads(options):
    q, k, v, mask = inputs((500, 333), heads=4, dim=9)

    @jax.jit
    def both(*arguments):
        def output(q, k, v, bias):
            return attend(q, k[:, :, :2], v[:, :, :2], mask=mask, bias=bias, **options).output

        result, pull_back = jax.vjp(output, *arguments)
        return output(*arguments), pull_back(result)

    results = []
    with running_on(USUAL[0]) as driver:
        # With 1 or 2 the backward pass takes whole heads, and with more it takes rows and columns.
        for driver.threads in (1, 2, 7, 32):
            results.append(
                jax.device_get(jax.tree.leaves(both(q, k, v, make_bias("relative", 0, 4))))
            )
    for other in results[1:]:
        for a, b in zip(results[0], other, strict=True):
            assert np.isfinite(a).all()
            np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("name", ["prior", "bayes"])
def test_a_selector_that_changes_its_head_picks_from_that_and_attends_to_the_original(name):
    def of_negated_keys(head):
        return SELECTORS[name](dataclasses.replace(head, k=-head.k))

    q, k, v, mask = inputs((64,))
    pattern = BlockPattern(4)
    got = attend(q, k, v, pattern=pattern, selector=of_negated_keys)
    np.testing.assert_array_equal(got.extra, attend(q, -k, v, pattern=pattern, selector=name).extra)
    sees = reference.connections(mask, pattern, np.asarray(got.extra))
    np.testing.assert_allclose(got.output, reference.softmax(q, k, v, 0, sees), atol=1e-5)
