"""The two searches. Both return tokens [B, max_length], filled out with the end token."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.config import DecodeConfig

# (token_BxK, position, cache) -> (logits_BxKxV, cache). Each array of a cache has B * K rows.
Step = Callable[[Array, Array, Any], tuple[Array, Any]]


def search(step: Step, cache: Any, start_B: Array, end_id: int, config: DecodeConfig) -> Array:
    """Greedy search for one beam, and beam search for more."""
    return (greedy if config.beams == 1 else beam_search)(step, cache, start_B, end_id, config)


def greedy(step: Step, cache: Any, start_B: Array, end_id: int, config: DecodeConfig) -> Array:
    """The likeliest allowed token, again and again."""

    def extend(state: tuple[Array, Array, Array, Array, Any]) -> tuple[Any, ...]:
        position, done_Bx1, last_Bx1, tokens_Bx1xT, cache = state
        logits_Bx1xV, cache = step(last_Bx1, position, cache)
        logits_Bx1xV = constrain(logits_Bx1xV, tokens_Bx1xT, position, end_id, config)
        last_Bx1 = jnp.where(done_Bx1, end_id, logits_Bx1xV.argmax(2).astype(jnp.int32))
        tokens_Bx1xT = tokens_Bx1xT.at[:, :, position].set(last_Bx1)
        return position + 1, last_Bx1 == end_id, last_Bx1, tokens_Bx1xT, cache

    tokens_Bx1xT = jnp.full((len(start_B), 1, config.max_length), end_id, jnp.int32)
    done_Bx1 = jnp.zeros((len(start_B), 1), bool)
    state = jax.lax.while_loop(
        lambda state: (state[0] < config.max_length) & ~state[1].all(),
        extend,
        (jnp.int32(0), done_Bx1, start_B[:, None].astype(jnp.int32), tokens_Bx1xT, cache),
    )
    return state[3][:, 0]


class _Beams(NamedTuple):
    position: Array
    last_BxK: Array
    tokens_BxKxT: Array
    log_prob_BxK: Array
    cache: Any
    best_BxT: Array
    """The best finished hypothesis so far."""
    best_score_B: Array


def beam_search(step: Step, cache: Any, start_B: Array, end_id: int, config: DecodeConfig) -> Array:
    """The best log-probability over length penalty. It stops when no live beam could win."""
    batch, beams, length = len(start_B), config.beams, config.max_length
    row_Bx1 = jnp.arange(batch)[:, None]

    def extend(state: _Beams) -> _Beams:
        position = state.position
        logits_BxKxV, cache = step(state.last_BxK, position, state.cache)
        next_BxKxV = jax.nn.log_softmax(logits_BxKxV.astype(jnp.float32))
        next_BxKxV = constrain(next_BxKxV, state.tokens_BxKxT, position, end_id, config)
        total = jax.lax.collapse(state.log_prob_BxK[:, :, None] + next_BxKxV, 1)
        # Each beam can end in only one way, so among twice as many candidates enough live on.
        log_prob_BxC, index_BxC = jax.lax.top_k(total, 2 * beams)
        parent_BxC, token_BxC = jnp.divmod(index_BxC, logits_BxKxV.shape[2])
        tokens_BxCxT = state.tokens_BxKxT[row_Bx1, parent_BxC].at[:, :, position].set(token_BxC)

        ends_BxC = (token_BxC == end_id) | (position == length - 1)
        score_BxC = jnp.where(ends_BxC, log_prob_BxC / penalty(position + 1, config), -jnp.inf)
        better_Bx1 = (score_BxC.max(1) > state.best_score_B)[:, None]
        winner_BxT = tokens_BxCxT[row_Bx1[:, 0], score_BxC.argmax(1)]

        log_prob_BxK, kept_BxK = jax.lax.top_k(jnp.where(ends_BxC, -jnp.inf, log_prob_BxC), beams)
        parent_rows = (row_Bx1 * beams + parent_BxC[row_Bx1, kept_BxK]).ravel()
        return _Beams(
            position + 1,
            token_BxC[row_Bx1, kept_BxK],
            tokens_BxCxT[row_Bx1, kept_BxK],
            log_prob_BxK,
            jax.tree.map(lambda x: x[parent_rows], cache),
            jnp.where(better_Bx1, winner_BxT, state.best_BxT),
            jnp.maximum(score_BxC.max(1), state.best_score_B),
        )

    def could_improve(state: _Beams) -> Array:
        bound_B = state.log_prob_BxK.max(1) / penalty(jnp.int32(length), config)
        return (state.position < length) & (bound_B > state.best_score_B).any()

    tokens_BxKxT = jnp.full((batch, beams, length), end_id, jnp.int32)
    start = _Beams(
        jnp.int32(0),
        jnp.tile(start_B[:, None].astype(jnp.int32), (1, beams)),
        tokens_BxKxT,
        # All beams start alike, so only one may live.
        jnp.full((batch, beams), -jnp.inf, jnp.float32).at[:, 0].set(0),
        cache,
        tokens_BxKxT[:, 0],
        jnp.full(batch, -jnp.inf, jnp.float32),
    )
    return jax.lax.while_loop(could_improve, extend, start).best_BxT


def penalty(length: Array, config: DecodeConfig) -> Array:
    """What a hypothesis's log-probability is divided by (Wu et al. 2016, equation 14, for gnmt)."""
    length = length.astype(jnp.float32)
    return ((5 + length) / 6 if config.penalty_form == "gnmt" else length) ** config.length_penalty


def constrain(
    score_BxKxV: Array, tokens_BxKxT: Array, position: Array, end_id: int, config: DecodeConfig
) -> Array:
    """The scores, with -inf for an early end and for each token that would repeat an n-gram.

    A hypothesis with no other token left may end, however short it is.
    """
    batch, beams, vocab_size = score_BxKxV.shape
    length, n = tokens_BxKxT.shape[2], config.no_repeat_ngram
    banned_BxKxC = jnp.full(
        (batch, beams, 1), jnp.where(position < config.min_length, end_id, vocab_size)
    )
    if 0 < n <= length:
        starts = length - n + 1
        repeats_BxKxT = jnp.arange(starts) + n <= position
        for i in range(n - 1):
            recent_BxKx1 = jax.lax.dynamic_index_in_dim(
                tokens_BxKxT, position - (n - 1) + i, axis=2
            )
            repeats_BxKxT &= tokens_BxKxT[:, :, i : i + starts] == recent_BxKx1
        followers_BxKxT = jnp.where(repeats_BxKxT, tokens_BxKxT[:, :, n - 1 :], vocab_size)
        banned_BxKxC = jnp.concatenate([banned_BxKxC, followers_BxKxT], axis=2)
    cells = jnp.arange(batch)[:, None, None], jnp.arange(beams)[:, None], banned_BxKxC
    allowed_BxKxV = score_BxKxV.at[cells].set(-jnp.inf, mode="drop")
    end_BxK = jnp.where(
        allowed_BxKxV.max(2) == -jnp.inf, score_BxKxV[:, :, end_id], allowed_BxKxV[:, :, end_id]
    )
    return allowed_BxKxV.at[:, :, end_id].set(end_BxK)
