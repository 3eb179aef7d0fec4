import hashlib
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_jax.config import DataConfig, arm_config, build_config
from bigbird_jax.config.systems import system_class
from bigbird_jax.data import first_stage, tokens
from bigbird_jax.data.corpus import load_corpus
from bigbird_jax.data.documents import Document
from bigbird_jax.data.first_stage import ranked_corpus
from bigbird_jax.metrics.rouge import rouge
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.systems.base import RunContext
from bigbird_jax.text import ranking
from bigbird_jax.text.oracle import bigram_recall, greedy_oracle
from bigbird_jax.text.sentences import candidates, split_paragraphs
from tests.study.cases import WORDS, json_lines, records, small_tokenizer

METHODS = ("identity", "tfidf", "textrank", "sumbasic", "oracle", "random")
STUDY = build_config({"extract.sentences": 2})
PASSAGES = st.lists(
    st.lists(st.sampled_from(WORDS), max_size=7).map(" ".join), min_size=1, max_size=8
)
LINES = "\n".join(f"Paragraph {number} ends here." for number in range(9))
TEXTS = st.lists(st.sampled_from([*WORDS, ". ", "\n", ".\n", "细胞", "3"]), max_size=50)


def system(arm, method):
    config = arm_config(STUDY, f"{arm}@extract.method={method}")
    return system_class(config)(RunContext(config))


def test_tfidf_weighs_the_titles_rare_words_most():
    passages = ["cells cells cells", "cells kinase", "cells light light", "nothing here"]
    assert ranking.tfidf(passages, "The kinase of cells") == [1, 0, 2, 3]
    assert ranking.tfidf(passages, "") == ranking.tfidf(passages, "Unrelated") == [2, 1, 3, 0]


@given(PASSAGES)
def test_textrank_is_the_fixed_point_of_its_equation(passages):
    words, places = [ranking.content_words(x) for x in passages], range(len(passages))

    def weight(i, j):
        logs = sum(math.log(max(len(words[x]), 2)) for x in (i, j))
        return (i != j) * len(set(words[i]) & set(words[j])) / logs

    out, rank = [sum(weight(j, k) for k in places) or 1 for j in places], [1.0] * len(passages)
    follow = [[weight(j, i) / out[j] for j in places] for i in places]
    for _ in range(150):
        rank = 0.15 + 0.85 * np.dot(follow, rank)
    assert (np.diff(rank[ranking.textrank(passages)]) < 1e-6).all()


def test_sumbasic_moves_on_from_the_words_that_it_has_covered():
    passages = ["cells grow", "cells grow grow cells", "genes divide genes", "the", "cells rest"]
    assert list(ranking.sumbasic(passages)) == [0, 2, 4, 1, 3]


@given(st.lists(st.sampled_from(WORDS), min_size=2, max_size=9), PASSAGES)
@settings(max_examples=40)
def test_the_oracles_first_sentence_is_rouges_own_best(reference, sentences):
    reference = " ".join(reference)
    scores = [sum(map(rouge(reference, x).get, ("rouge1", "rouge2"))) for x in sentences]
    chosen = greedy_oracle(sentences, reference, 3)
    assert (scores[chosen[0]] if chosen else 0) == pytest.approx(max(scores))
    recalls = [rouge(reference, x)["rouge2_recall"] / 100 for x in sentences]
    np.testing.assert_allclose(bigram_recall(sentences, reference), recalls)


def test_the_oracle_adds_what_is_missing_and_stops_when_nothing_helps():
    sentences = ["Cells grew fast.", "Cells grow fast today.", "Rain fell.", "Genes divided."]
    assert greedy_oracle(sentences, "Cells grow fast today. Genes divide.", 5) == [1, 3]
    assert greedy_oracle(sentences, "Cells grow fast today. Genes divide.", 1) == [1]
    assert greedy_oracle(sentences, "细胞", 5) == []


def test_trigram_blocking_skips_a_sentence_without_holding_it_against_later_ones():
    sentences = ["We show that cells grow.", "we show that genes divide", "that genes divide too"]
    assert list(ranking.without_repeats(sentences, [0, 1, 2])) == [0, 2]


def test_a_heading_stays_with_its_paragraph_and_one_long_line_is_cut_up():
    text = "Methods\nWe try. It works.\nMore follows here in this line."
    assert split_paragraphs(text) == [
        "Methods\nWe try. It works.",
        "More follows here in this line.",
    ]
    assert candidates(text) == ["More follows here in this line."]
    assert [len(x.split()) for x in split_paragraphs("One two three. " * 250)] == [300, 300, 150]


@given(TEXTS.map(" ".join).filter(str.strip), st.sampled_from(METHODS))
def test_a_first_stage_loses_no_word_and_only_the_oracle_reads_the_reference(article, method):
    one, other = (Document("", article, x, "Light") for x in ("cells grow", "genes divide"))
    model, rule = system("bayes", method), system("textrank", method)
    ranked, chosen = model.first_stage(one).article, rule.first_stage(one).article
    assert sorted(ranked.split()) == sorted(article.split())
    assert len(chosen.splitlines()) <= 2
    assert set(chosen.splitlines()) <= set(candidates(article))
    assert system("lead", method).first_stage(one) == one
    if method != "oracle":
        assert model.first_stage(other).article == ranked
        assert rule.first_stage(other).article == chosen


def corpus_of(folder, rows, **fields):
    folder.mkdir(exist_ok=True)
    (folder / "train.jsonl").write_text(json_lines(rows))
    return load_corpus(DataConfig(str(folder), **fields), folder.parent / "cache")


def test_a_model_trains_on_paragraphs_ranked_against_the_title(tmp_path):
    row = {"article": "Cells grow.\nGenes divide.", "abstract": "Cells grow.", "Title": "On genes"}
    corpus = corpus_of(tmp_path / "a", [row])
    ranked = {x: ranked_corpus(corpus, x, 0, 1) for x in ("tfidf", "oracle")}
    assert ranked["tfidf"].splits["train"][0].article == "Genes divide.\nCells grow."
    assert ranked["oracle"].splits["train"][0].article == row["article"]
    assert len({x.train_digest for x in (corpus, *ranked.values())}) == 3


def test_a_document_is_ranked_alike_from_the_cache_or_as_it_is_read(tmp_path):
    corpus = corpus_of(tmp_path / "a", [{"article": LINES, "abstract": "Cells."}] * 3)
    wanted = [first_stage.ranked(x, "random", 1) for x in corpus.splits["train"]]
    assert wanted != list(corpus.splits["train"])
    assert list(ranked_corpus(corpus, "random", 1, 2).splits["train"]) == wanted


@pytest.mark.parametrize("arm", ["bayes", "td", "xlnet", "bertsum"])
def test_only_the_documents_that_are_learned_from_are_ranked_or_tokenized(
    tmp_path, monkeypatch, arm
):
    def recording(function):
        def record(given, *rest, **options):
            touched.update(x.id for x in ([given] if isinstance(given, Document) else given))
            return function(given, *rest, **options)

        return record

    touched, corpus = set(), corpus_of(tmp_path / "a", records(5))
    monkeypatch.setattr(first_stage, "ranked", recording(first_stage.ranked))
    monkeypatch.setattr(tokens, "tokenize", recording(tokens.tokenize))
    monkeypatch.setattr(tokens, "learned_tokenizer", lambda *_: small_tokenizer())
    model = system(f"{arm}@model.init=@train.documents=2", "tfidf")
    model.prepare(corpus)
    assert touched == {x.id for x in corpus.splits["train"][:2]}
    assert len(model.examples(corpus)) == 2


def test_titles_leave_the_fingerprint_of_earlier_runs_as_it_was(tmp_path):
    row = records(1)[0]
    plain, titled = (corpus_of(tmp_path / "a", [row | x]) for x in ({}, {"title": "Cells"}))
    released = hashlib.sha256(json.dumps(list(row.values())).encode()).hexdigest()[:16]
    assert plain.train_digest == titled.train_digest == released
    assert (bool(plain.titles_digest), bool(titled.titles_digest)) == (False, True)


def test_a_title_is_never_the_summary_and_need_not_be_text(tmp_path):
    row = {"article": "Cells grow.", "title": "Growth"}
    assert corpus_of(tmp_path / "a", [row], summary_field="title").splits["train"][0].title == ""
    row |= {"abstract": "Cells.", "title": {"main": "Growth"}}
    assert corpus_of(tmp_path / "a", [row]).splits["train"][0].title == ""
    with pytest.raises(UserError, match="the title must be text"):
        corpus_of(tmp_path / "a", [row], title_field="title")
