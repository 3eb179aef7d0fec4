"""What programs written for an earlier release rely on."""

import pkgutil

import jax.numpy as jnp
import numpy as np
import pytest

from bigbird_jax.attention import attend, mixers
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


def test_attentions_settings_keep_their_positions():
    config = AttentionConfig("softmax", "bayes", False, 64, 3, 2, 3, 1, "ei")
    assert config == AttentionConfig("softmax", "bayes", rounds=1, acquisition="ei")
