import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bigbird_jax.attention import panels
from tests.models.cases import logits_of, make_batch, make_spec, random_params


@pytest.mark.parametrize(
    ("flags", "width"), [("sse avx2 fma", 16), ("avx2 avx512f", 64), ("fp asimd", 64), (None, 64)]
)
def test_panels_are_as_wide_as_the_cpus_kernel(tmp_path, flags, width):
    if flags:
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\n\n" * 2)
    assert panels.kernel_width(tmp_path / "cpuinfo") == width


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (4, 16), (4, 64), (4, 150), (40, 64)])
@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_panels_multiply_as_the_matrix_does(monkeypatch, rows, width, leading):
    monkeypatch.setattr(panels, "WIDTH", width)
    rng = np.random.default_rng(0)
    x, matrix = (rng.normal(size=(*leading, *s)).astype("f4") for s in ((rows, 7), (7, 150)))
    got = jax.jit(lambda x, matrix: panels.Panels.of(matrix, rows).multiply_left(x))(x, matrix)
    np.testing.assert_allclose(got, x @ matrix, atol=1e-5)
    if not leading:
        got = jax.jit(lambda x, tall: panels.times_transposed(tall, rows)(x))(x, matrix.T)
        np.testing.assert_allclose(got, x @ matrix, atol=1e-5)


@pytest.mark.parametrize(
    ("arm", "precision", "tolerance"),
    [("full", "float32", 1e-4), ("aft", "float32", 1e-4), ("full", "bfloat16", 0.05)],
)
def test_beams_that_change_places_read_their_own_ancestors(monkeypatch, arm, precision, tolerance):
    # So narrow that even this model's heads are cut into panels, the last of them padded.
    monkeypatch.setattr(panels, "WIDTH", 3)
    spec, batch, beams, length = make_spec(arm), make_batch(), 3, 8
    params, rng = random_params(spec), np.random.default_rng(0)
    tokens = rng.integers(24, size=(length, 2, beams))
    parents = (rng.integers(beams, size=tokens.shape) + np.array([[0], [beams]])).reshape(
        length, -1
    )

    @jax.jit
    def last_logits(params):
        model = dataclasses.replace(spec, precision=precision).bind(params)
        memory, _ = model.encode(batch.source_BxS, batch.source_mask_BxS)
        step, cache = model.start_decoding(memory, batch.source_mask_BxS, beams, length)

        def advance(cache, inputs):
            token_BxK, parent_rows, position = inputs
            logits, cache = step(token_BxK, position, cache)
            return cache.follow(parent_rows, position), logits

        return jax.lax.scan(advance, cache, (tokens, parents, jnp.arange(length)))[1][-1]

    history = np.zeros((2 * beams, length), np.int32)
    for position in range(length):
        history = history[parents[position - 1]]
        history[:, position] = tokens[position].ravel()
    each_beam = type(batch)(*(x.repeat(beams, 0) for x in batch))._replace(previous_BxT=history)
    wanted = logits_of(spec, params, each_beam)[:, -1].reshape(2, beams, -1)
    np.testing.assert_allclose(last_logits(params), wanted, atol=tolerance)
