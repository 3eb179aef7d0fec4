import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigbird_jax.config import Architecture, TrainConfig
from bigbird_jax.config.schema import BertSumConfig
from bigbird_jax.models import bertsum
from bigbird_jax.models.bertsum import BertSumSpec, Sentences
from bigbird_jax.models.layers import NO_DROPOUT
from bigbird_jax.models.pretrained.encoders import find_encoder
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.systems.windows import pack
from bigbird_jax.training.step import initial_state, train_step
from tests.models.peers import peer
from tests.rivals.cases import random_params, save_peer, shaped, tokens
from tests.study.cases import small_tokenizer

SMALL_HEAD = BertSumConfig(head_layers=1, head_mlp_width=4)
SPEC = BertSumSpec(shaped(**bertsum.FORM), dataclasses.replace(SMALL_HEAD, head="dual"), 60)
TEXTS = ["Naïve T-cells divide [SEP] slowly.", "We show that they grow under light, and why."]


@given(st.lists(st.integers(0, 20), min_size=1, max_size=12), st.integers(8, 60))
def test_windows_hold_whole_sentences_in_order(lengths, longest):
    sentences, tokenizer = [[2 + i] * n for i, n in enumerate(lengths)], small_tokenizer()
    batch = jax.tree.map(lambda x: x[0], pack(sentences, tokenizer, SPEC, longest))
    starts, total = batch.start_BxT[batch.target_mask_BxT], 0
    assert len(starts) >= 1
    for number, start in enumerate(starts):
        words = sentences[number][: min(16, longest) - 2]
        end, total = start + len(words) + 2, total + len(words) + 2
        assert batch.source_BxS[start:end].tolist() == [
            tokenizer.start_id,
            *words,
            tokenizer.end_id,
        ]
        assert start // 16 == (end - 1) // 16
        assert (batch.segment_BxS[start:end] == number % 2).all()
        assert np.flatnonzero(batch.sentence_BxS == number).tolist() == [*range(start + 1, end - 1)]
    assert batch.source_mask_BxS[:longest].sum() == batch.source_mask_BxS.sum() == total


def test_vectors_are_each_windows_own_and_a_frozen_head_learns_as_a_thawed_one():
    params = random_params(SPEC)
    batch = pack([tokens(n, seed=n) for n in (5, 4, 9)], small_tokenizer(), SPEC, 60)
    batch.target_BxT[0, 1] = 1
    model = SPEC.bind(params)
    vectors = jax.jit(model.vectors)(batch)
    second = jax.jit(model.bert)(*(x[:, 16:27] for x in batch[:3]))[0]
    np.testing.assert_allclose(vectors[0, 2], [second[0], second[1:-1].sum(0)], atol=1e-5)

    def gradient(spec, params, batch):
        return jax.jit(jax.grad(lambda x: spec.bind(x).loss(batch, 0, NO_DROPOUT, False)))(params)

    frozen = dataclasses.replace(SPEC, config=dataclasses.replace(SPEC.config, freeze=True))
    head = {name: x for name, x in params.items() if name.startswith("head/")}
    # With less padding, too.
    rows = Sentences(vectors[:, :4], batch.source_mask_BxS, *(x[:, :4] for x in batch[-2:]))
    thawed = gradient(SPEC, params, batch)
    for name, x in gradient(frozen, head, rows).items():
        np.testing.assert_allclose(x, thawed[name], atol=1e-5)
    assert all(np.isfinite(x).all() for x in thawed.values())
    assert all(
        thawed[x].any() for x in ("bert/segment_table", "head/of_sums/layers/mlp/out/kernel")
    )


def test_a_frozen_encoder_adds_nothing_to_a_training_step():
    def flops(freeze, encoder_mlp_width):
        shape = dataclasses.replace(SPEC.shape, mlp_width=encoder_mlp_width)
        spec = BertSumSpec(shape, dataclasses.replace(SMALL_HEAD, freeze=freeze), 64)
        state = jax.eval_shape(lambda x: initial_state(TrainConfig(), x), spec.shapes)
        step = jax.jit(lambda state, batch: train_step(spec, TrainConfig(), state, batch))
        return step.lower(state, spec.largest_batch()).cost_analysis()["flops"]

    assert flops(True, 12) == flops(True, 1200) < flops(False, 1200) / 10


def test_the_heads_have_the_sizes_of_their_descriptions():
    def size(head):
        spec = BertSumSpec(Architecture(width=768), BertSumConfig(head, freeze=True), 512)
        return sum(x.size for x in jax.eval_shape(spec.init).values())

    def transformer(width):
        return 2 * (4 * (width + 1) * width + 2 * width * 2048 + 2048 + 5 * width) + 2 * width

    assert size("plain") == transformer(768) + 769
    assert size("dual") == 2 * transformer(768) + 769
    assert size("conv") == 769 * 384 + transformer(384) + 385


def test_every_head_gets_the_same_encoder_from_scratch():
    plain = dataclasses.replace(SPEC, config=SMALL_HEAD)
    np.testing.assert_array_equal(
        *jax.jit(lambda: [x.init()["bert/embedding"] for x in (plain, SPEC)])()
    )


def compare(name, theirs, ids):
    torch, found = peer("torch"), find_encoder(name, "bertsum")
    spec = BertSumSpec(found.shape, SMALL_HEAD, 16)
    head = {k: np.zeros(x.shape) for k, x in jax.eval_shape(spec.init).items() if k[:4] == "head"}
    mask, segment = np.arange(ids.shape[1]) < np.array([[99], [6]]), ids % 2
    ours = jax.jit(lambda x: spec.bind(x).bert(ids, mask, segment))(found.params() | head)
    more = {"token_type_ids": torch.tensor(segment).long()} if found.family == "bert" else {}
    with torch.no_grad():
        wanted = theirs(torch.tensor(ids).long(), torch.tensor(mask), **more).last_hidden_state
    np.testing.assert_allclose(ours[mask], wanted.numpy()[mask], atol=1e-3)
    return found.tokenizer


@pytest.mark.peers
def test_a_bert_with_a_task_head_and_only_a_word_list_matches_transformers(tmp_path):
    transformers = peer("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=23, intermediate_size=24, **sizes)
    theirs = transformers.BertForMaskedLM(config)
    (save_peer(theirs, tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"has no tokenizer\.json or vocab\.txt"):
        find_encoder(str(tmp_path), "bertsum")
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\ncell\n##s\n")
    tokenizer = compare(str(tmp_path), theirs.bert, tokens(2, 11))
    assert (tokenizer.start_id, *tokenizer.encode("Cells"), tokenizer.end_id) == (2, 4, 5, 3)
    with pytest.raises(UserError, match="is a bert model, and xlnet starts from xlnet"):
        find_encoder(str(tmp_path), "xlnet")


@pytest.mark.peers
@pytest.mark.slow
def test_distilbert_matches_transformers():
    transformers, name = peer("transformers"), "distilbert/distilbert-base-uncased"
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = np.array([their_tokenizer(TEXTS[1]).input_ids] * 2)
    tokenizer = compare(name, transformers.AutoModel.from_pretrained(name), ids)
    assert [tokenizer.start_id, *tokenizer.encode(TEXTS[1]), tokenizer.end_id] == ids[0].tolist()
    assert tokenizer.end_id not in tokenizer.encode(TEXTS[0])
