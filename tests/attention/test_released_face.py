"""What programs written for an earlier release rely on."""

import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bigbird_jax.attention import BlockPattern, RelativeBias, attend, mixers
from bigbird_jax.config import AttentionConfig
from tests.attention.cases import PATTERN, inputs


def test_a_selector_can_attend_to_cells_apart():
    def heaviest(head):
        block_N = jnp.arange(len(head.mask))
        cells = head.mix_cells(mixers.softmax, block_N, head.everything(block_N))
        return head.best(cells.log_weight().mean((2, 3)))

    q, k, v, _ = inputs((40,), heads=1)
    q[:], k[:, 24:28] = 1, 9
    assert np.all(attend(q, k, v, pattern=PATTERN, selector=heaviest).extra[0, 0, 1:5, 0] == 6)


@pytest.mark.parametrize(
    "name",
    [
        *("aft_blocks:mix_rows", "api:attention_path", "api:SELECTORS", "api:head_keys"),
        *("bayes:BayesSelector", "bayes:search", "bias:NoBias", "cached:attend_cached"),
        *("compressed:visible", "cudnn:usable", "dense", "gp:posterior", "graph:BlockPattern"),
        *("head:Head", "head:to_blocks", "kernel:softmax_attention", "mixers:Partial"),
        *("mixers:softmax", "mixers:aft", "mixers:merge", "mixers:stable_exp", "priors:aft_prior"),
        *("products:matmul", "published:table", "reference:connections", "remainder"),
        *("rows:exactly", "selectors:pooled", "sparse:KEEP_PICKS", "surrogate:believe"),
    ],
)
def test_released_import_paths_still_work(name):
    assert pkgutil.resolve_name(f"bigbird_jax.attention.{name}")


def test_a_selector_keeps_its_block_size_on_a_short_document():
    def by_quarters(head):
        return head.best(head.k.reshape(-1, 4, 16 * 4).max((1, 2)))

    q, k, v, _ = inputs((48,))
    got = attend(q, k, v, pattern=BlockPattern(64), selector=by_quarters)
    np.testing.assert_allclose(got.output, attend(q, k, v).output, atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_numpys_float64_is_taken_as_float32():
    q, k, v, _ = inputs((20,))
    got = attend(*(x.astype(np.float64) for x in (q, k, v))).output
    np.testing.assert_array_equal(got, attend(q, k, v).output)


@pytest.mark.parametrize("options", [{"mixer": "aft"}, {"pattern": PATTERN, "remainder": True}])
def test_a_float64_bias_goes_with_float32_inputs(options):
    q, k, v, _ = inputs((40,), heads=1)

    def slope(table):
        def output(k):
            return attend(q, k, v, bias=RelativeBias(table), **options).output

        return jax.jvp(output, (k,), (v,))[1]

    with jax.enable_x64():
        table = np.linspace(-1, 1, 5)[None]
        np.testing.assert_allclose(slope(table), slope(table.astype(np.float32)), atol=1e-5)


def test_attentions_settings_keep_their_positions():
    config = AttentionConfig("softmax", "bayes", False, 64, 3, 2, 3, 1, "ei")
    assert config == AttentionConfig("softmax", "bayes", rounds=1, acquisition="ei")
