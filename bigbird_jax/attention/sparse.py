"""Any mixer over the graph of window, global and extra blocks, for one head."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from bigbird_jax.attention import published, rows, selectors
from bigbird_jax.attention.bayes import BayesSelector, search
from bigbird_jax.attention.graph import valid_picks
from bigbird_jax.attention.head import Head
from bigbird_jax.attention.mixers import merge
from bigbird_jax.attention.remainder import attend_remainder
from bigbird_jax.attention.selectors import Selector

# Values with this name are kept for the backward pass, which therefore never selects again.
PICKS = "picks"
KEEP_PICKS = jax.checkpoint_policies.save_only_these_names(PICKS)


def attend_sparse(
    selector: Selector | BayesSelector, head: Head, remainder: bool, fused: str | None
) -> tuple[Array, Array]:
    """The output, [N * block_size, D], and the picks, [N, num_extra]."""
    graph, block_N = head.graph, jnp.arange(len(head.mask), dtype=jnp.int32)
    inputs = {name: getattr(head, name) for name in ("q", "k", "v", "bias")}
    constant = dataclasses.replace(head, **jax.lax.stop_gradient(inputs))
    found = None
    if not head.pattern.num_extra:
        picks_NxM = jnp.zeros((len(block_N), 0), jnp.int32)
    elif isinstance(selector, BayesSelector):
        found = search(selector, constant)
        picks_NxM = found.picks_NxM
    else:
        picks_NxM = _select(selector, constant)
    picks_NxM = checkpoint_name(picks_NxM, PICKS)

    extra_NxM = picks_NxM[:, :0] if selector is selectors.none else picks_NxM
    columns_NxM = jnp.concatenate([graph.fixed_NxM, extra_NxM], axis=1)
    if remainder:
        rest = attend_remainder(head, picks_NxM)
        output_NxTxD = merge(rows.partial(head, block_N, columns_NxM), rest).output()
    else:
        output_NxTxD = rows.output(head, block_N, columns_NxM, fused)
    global_MxTxD = rows.output(head, graph.global_M, None, fused)
    if found and not fused:
        # The search has attended already, so the lines above serve only for their derivative.
        attended = merge(found.rows, rest) if remainder else found.rows
        output_NxTxD = _known(attended.output(), output_NxTxD)
        global_MxTxD = _known(found.global_rows.output(), global_MxTxD)
    output_NxTxD = output_NxTxD.at[graph.global_M].set(
        global_MxTxD, mode="drop", wrap_negative_indices=False, unique_indices=True
    )
    return jax.lax.collapse(output_NxTxD, 0, 2), picks_NxM


def _select(selector: Selector, head: Head) -> Array:
    """[N, num_extra]: the selector's picks, without those that break the graph's rules."""
    shape = (len(head.mask), head.pattern.num_extra)
    picks_NxM = jnp.asarray(selector(head))
    if published.breaks_rules(selector):
        return picks_NxM
    if picks_NxM.shape != shape or not jnp.issubdtype(picks_NxM.dtype, jnp.integer):
        raise ValueError(
            f"A selector must return integers of shape [blocks, num_extra] = {shape}, not "
            f"{picks_NxM.dtype} of shape {picks_NxM.shape}. head.best(scores) makes them."
        )
    return valid_picks(picks_NxM, head.graph.open_NxN)


@jax.custom_jvp
def _known(value: Array, twin: Array) -> Array:
    """`value`, with the derivative of `twin`, which equals it and so is never computed."""
    return value


@_known.defjvp
def _known_jvp(inputs: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    return _known(*inputs), tangents[1]
