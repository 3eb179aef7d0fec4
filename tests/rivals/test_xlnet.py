import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_jax import Summarizer
from bigbird_jax.config import DataConfig, TrainConfig, build_config
from bigbird_jax.config.arms import arm_config
from bigbird_jax.config.schema import XLNetConfig
from bigbird_jax.data.corpus import load_corpus
from bigbird_jax.data.tokens import Example
from bigbird_jax.models import xlnet
from bigbird_jax.models.pretrained.encoders import find_encoder
from bigbird_jax.models.xlnet import XLNetSpec
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.systems.base import RunContext
from bigbird_jax.systems.card import ModelCard
from bigbird_jax.systems.xlnet import XLNet, nearest_to_centres
from bigbird_jax.text.sentences import candidates
from bigbird_jax.training.step import initial_state, train_step
from tests.models.peers import peer
from tests.rivals.cases import random_params, save_peer, shaped, tokens
from tests.study.cases import records, small_tokenizer, write_corpus

SPEC = XLNetSpec(shaped(**xlnet.FORM), XLNetConfig(segment=9, memory=4))
PARAMS = random_params(SPEC)


@jax.jit
def queries(ids, places):
    model = SPEC.bind(PARAMS)
    return model(ids, ids >= 0, model.empty_memory(1, 4), (places, places >= 0)).query_BxTxE[0]


@given(st.permutations(range(9)), st.integers(0, 3))
@settings(max_examples=30)
def test_a_target_sees_the_earlier_targets_and_never_itself(order, turn):
    ids, places = tokens(1, 9), np.array([order[:4]])
    other = ids.copy()
    other[0, order[turn]] = 1
    change = abs(queries(ids, places) - queries(other, places)).max(1)
    assert (change > 0).tolist() == [later > turn for later in range(4)]


@pytest.mark.peers
@pytest.mark.parametrize("kept", [4, 10])
def test_both_streams_and_the_memory_match_transformers(tmp_path, kept):
    torch, transformers = peer("torch"), peer("transformers")
    sizes = {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24, "mem_len": kept}
    theirs = transformers.XLNetLMHeadModel(transformers.XLNetConfig(vocab_size=290, **sizes))
    found = find_encoder(str(save_peer(theirs, tmp_path)), "xlnet")
    model = XLNetSpec(found.shape, XLNetConfig()).bind(jax.device_put(found.params()))
    read = jax.jit(lambda *arguments: (s := model(*arguments), model.logits(s.query_BxTxE)))
    memory, mems, rng = model.empty_memory(2, kept), None, np.random.default_rng(0)

    for number in range(3):
        ids, mask = tokens(2, 7, seed=number), np.arange(7) < np.array([[7], [7 - number // 2]])
        places = np.array([rng.permutation(6)[:3] for _ in ids])
        hidden = np.zeros((2, 7, 7), np.float32)
        for row, order in enumerate(places):
            for turn, place in enumerate(order):
                hidden[row, :, place] = 1
                hidden[row, order[turn + 1 :], place] = 0
        given = {
            "attention_mask": torch.tensor(mask).float(),
            "token_type_ids": torch.zeros(2, 7).long(),
            "perm_mask": torch.tensor(hidden),
            "target_mapping": torch.tensor(np.eye(7, dtype=np.float32)[places]),
        }
        with torch.no_grad():
            wanted = theirs(torch.tensor(ids).long(), mems=mems, output_hidden_states=True, **given)
        (content, query, memory), logits = read(ids, mask, memory, (places, places >= 0))
        mems = wanted.mems
        np.testing.assert_allclose(content[mask], wanted.hidden_states[-2].numpy()[mask], atol=1e-4)
        np.testing.assert_allclose(query, wanted.hidden_states[-1], atol=1e-4)
        np.testing.assert_allclose(logits, wanted.logits, atol=1e-4)
        states = torch.stack(mems).numpy().swapaxes(1, 2)
        real = np.asarray(memory.mask_BxM)[:, -states.shape[2] :]
        ours = np.asarray(memory.states_YxBxMxE)[:, :, -states.shape[2] :]
        np.testing.assert_allclose(ours[:, real], states[:, real], atol=1e-4)

    article = records(1)[0]["article"]
    chosen = Summarizer(tmp_path).summarize(article).text.splitlines()
    assert len(chosen) == 6
    assert chosen == [x for x in candidates(article) if x in chosen]
    with pytest.raises(UserError, match=r"no use for decode\.beams"):
        Summarizer(tmp_path, beams=2)


def rival(**settings):
    values = {"model.init": "", "xlnet.segment": 12, "xlnet.memory": 5, **settings}
    card = ModelCard(shaped(**xlnet.FORM, vocab_size=290), small_tokenizer(), "", None)
    system = XLNet(RunContext(arm_config(build_config(values), "xlnet")))
    system.set_card(card)
    return system


@given(st.integers(1, 40), st.integers(0, 10**6))
def test_a_training_row_is_a_segment_with_what_came_just_before(length, draw):
    batch = BATCHER.batch([Example(np.arange(2, 2 + length), [])], [draw], False)
    ids, mask = (np.hstack([batch[i], batch[i + 2]])[0] for i in (0, 1))
    assert (np.diff(ids[mask]) == 1).all()
    assert (np.diff(np.flatnonzero(mask)) == 1).all()
    size, places = min(length, 12), batch.place_BxT[batch.target_mask_BxT]
    assert batch.source_mask_BxS.sum() == size
    assert batch.context_mask_BxM.sum() == min(5, batch.source_BxS[0, 0] - 2)
    assert len(set(places)) == len(places) == -(-size // 6)
    assert places.max() < size


BATCHER = rival()


def test_the_whole_article_is_read_and_the_memory_carries_its_start_on():
    model = rival(**{"data.max_input_length": 8})
    model.use(random_params(model.spec))
    reading = model.read(records(1)[0]["article"])
    assert reading.input_tokens == reading.article_tokens > 100
    ids, owner = reading.inputs
    other = ids.copy()
    other[11] += 1
    change = abs(model.encode(reading) - model.encode(reading._replace(inputs=(other, owner))))
    assert change[owner[24]].max() > 0
    assert change[-1].max() == 0


@pytest.mark.parametrize("method", ["identity", "tfidf"])
def test_it_records_the_tokens_that_it_read_and_says_if_the_limit_does_not_hold(tmp_path, method):
    model, seen = rival(**{"data.max_input_length": 20, "extract.method": method}), []
    corpus = load_corpus(DataConfig(str(write_corpus(tmp_path / "corpus"))), tmp_path / "cache")
    is_noted = any("data.max_input_length" in note for note in model.prepare(corpus))

    def segment(params, ids, mask, memory):
        seen.append(mask.sum())
        return np.zeros((*ids.shape, model.card.shape.width)), memory

    model.params, model._segment = {}, segment
    details = model.summarize(records(1)[0]["article"]).details
    assert details["input_tokens"] == sum(seen)
    assert (is_noted, sum(seen)) == (
        (True, details["article_tokens"]) if method == "identity" else (False, 20)
    )


def test_a_step_accumulates_with_no_memory():
    spec, config = XLNetSpec(SPEC.shape, XLNetConfig(9, 0)), TrainConfig(accumulate=2)
    batch = jax.tree.map(lambda x: x.repeat(2, 0), spec.largest_batch())
    state, _ = jax.eval_shape(
        lambda: train_step(spec, config, initial_state(config, PARAMS), batch)
    )
    assert state.params.keys() == PARAMS.keys()


def test_each_cluster_gives_its_most_central_sentence():
    points = np.array([[x + dx, 0.0] for x in (0, 100, 200) for dx in (-1, 0.1, 1)])
    assert sorted(nearest_to_centres(points, 3, 0)) == [1, 4, 7]
    assert nearest_to_centres(points[[0, 0, 3, 3]], 3, 0) == [0, 2]
