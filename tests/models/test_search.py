import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_jax.config import DecodeConfig
from bigbird_jax.decoding.constraints import Marks
from bigbird_jax.decoding.search import search
from tests.models.cases import END, generate, make_batch, make_spec, random_params

# The start token lies outside the vocabulary, so that it is part of no repeated n-gram.
VOCAB, LENGTH, START = 4, 5, 4


def table_of_logits(seed):
    """A language model for each of two documents: its logits after every possible prefix."""
    size = (2, (VOCAB + 1) ** LENGTH, VOCAB)
    return 2 * np.random.default_rng(seed).normal(size=size).astype(np.float32)


@functools.partial(jax.jit, static_argnums=1)
def run_search(table, config):
    """The cache holds the prefix, so the logits are right only if it follows the beams."""

    def step(token_BxK, position, prefix):
        prefix = (VOCAB + 1) * prefix + jnp.where(position > 0, token_BxK.ravel() + 1, 0)
        return table[jnp.arange(2)[:, None], prefix.reshape(2, -1)], prefix

    return search(step, jnp.zeros(2 * config.beams, int), 2, Marks(START, END), config)


def log_probs(table, tokens):
    prefix = functools.reduce(lambda code, token: (VOCAB + 1) * code + token + 1, tokens, 0)
    return scipy.special.log_softmax(table[prefix].astype(np.float64))


def is_allowed(tokens, config):
    n = config.no_repeat_ngram
    grams = [tokens[i : i + n] for i in range(len(tokens) - n + 1)] if n else []
    return len(set(grams)) == len(grams) and END not in tokens[: config.min_length]


def exhaustive(table, config):
    def score(tokens):
        total = sum(log_probs(table, tokens[:i])[token] for i, token in enumerate(tokens))
        base = (5 + len(tokens)) / 6 if config.penalty_form == "gnmt" else len(tokens)
        return total / base**config.length_penalty

    everything = (
        t for n in range(1, LENGTH + 1) for t in itertools.product(range(VOCAB), repeat=n)
    )
    whole = (t for t in everything if END not in t[:-1] and (t[-1] == END or len(t) == LENGTH))
    return max((t for t in whole if is_allowed(t, config)), key=score)


def filled(tokens):
    return [*tokens, *[END] * (LENGTH - len(tokens))]


@pytest.mark.parametrize(
    "rules",
    [
        (0, LENGTH, 0.0, "gnmt", 0),
        (0, LENGTH, 2.0, "gnmt", 0),
        (2, LENGTH, 1.0, "power", 2),
        (1, LENGTH, 0.8, "gnmt", 1),
        (LENGTH, LENGTH, 0.8, "gnmt", 3),
    ],
)
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6))
def test_a_wide_beam_equals_exhaustive_search(rules, seed):
    table, config = table_of_logits(seed), DecodeConfig(3 ** (LENGTH - 1), *rules)
    assert run_search(table, config).tolist() == [filled(exhaustive(t, config)) for t in table]


@pytest.mark.parametrize(("min_length", "ngram"), [(0, 0), (3, 2), (2, 1), (4, 3), (5, 1), (0, 9)])
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6))
def test_greedy_takes_the_likeliest_allowed_token(min_length, ngram, seed):
    table, config = (
        table_of_logits(seed),
        DecodeConfig(1, min_length, LENGTH, no_repeat_ngram=ngram),
    )
    for got, one in zip(run_search(table, config).tolist(), table, strict=True):
        tokens = ()
        while END not in tokens and len(tokens) < LENGTH:
            ranked = np.argsort(-log_probs(one, tokens)).tolist()
            tokens += (next((t for t in ranked if is_allowed((*tokens, t), config)), END),)
        assert got == filled(tokens)


def test_beam_search_ends_a_hypothesis_that_has_no_allowed_token_left():
    tokens = run_search(table_of_logits(0), DecodeConfig(4, 5, LENGTH, no_repeat_ngram=1))
    assert [sorted(row) for row in tokens[:, :3].tolist()] == [[0, 2, 3]] * 2


def test_beam_search_of_a_document_does_not_depend_on_its_neighbours():
    spec, batch, config = make_spec("aft"), make_batch(), DecodeConfig(3, 4, 12)
    params = random_params(spec, deviation=1)
    alone = generate(spec, params, type(batch)(*(x[1:, :29] for x in batch)), config)
    np.testing.assert_array_equal(generate(spec, params, batch, config)[1:], alone)
