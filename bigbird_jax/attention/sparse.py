"""Any mixer over the graph of window, global and extra blocks, for one head."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from bigbird_jax.attention import published
from bigbird_jax.attention.bayes import PICKS, BayesSelector, attend_by_search
from bigbird_jax.attention.graph import valid_picks
from bigbird_jax.attention.head import Head
from bigbird_jax.attention.mixers import Mixer
from bigbird_jax.attention.selectors import Selector


def attend_sparse(
    mixer: Mixer, selector: Selector | BayesSelector, head: Head
) -> tuple[Array, Array]:
    """The output, [N * block_size, D], and the picks, [N, num_extra]."""
    graph = head.graph
    if isinstance(selector, BayesSelector) and head.pattern.num_extra:
        rows, global_rows, picks_NxM = attend_by_search(selector, mixer, head)
    else:
        block_N = jnp.arange(len(head.mask), dtype=jnp.int32)
        picks_NxM = _select(selector, head)
        columns_NxM = jnp.concatenate([graph.fixed_NxM, picks_NxM], axis=1)
        rows = head.mix_rows(mixer, block_N, columns_NxM)
        everything_MxN = jnp.tile(block_N, (len(graph.global_M), 1))
        global_rows = head.mix_rows(mixer, graph.global_M, everything_MxN)
    output_NxTxD = (
        rows.output()
        .at[graph.global_M]
        .set(global_rows.output(), mode="drop", wrap_negative_indices=False, unique_indices=True)
    )
    return jax.lax.collapse(output_NxTxD, 0, 2), picks_NxM


def _select(selector: Selector | BayesSelector, head: Head) -> Array:
    shape = (len(head.mask), head.pattern.num_extra)
    if isinstance(selector, BayesSelector) or not head.pattern.num_extra:
        return jnp.zeros(shape, jnp.int32)
    picks_NxM = jnp.asarray(selector(head))
    if selector in (published.huggingface, published.huggingface_padded):
        return picks_NxM
    if picks_NxM.shape != shape or not jnp.issubdtype(picks_NxM.dtype, jnp.integer):
        raise ValueError(
            f"A selector must return integers of shape [blocks, num_extra] = {shape}, not "
            f"{picks_NxM.dtype} of shape {picks_NxM.shape}. head.best(scores) makes them."
        )
    return checkpoint_name(valid_picks(picks_NxM, head.graph.open_NxN), PICKS)
