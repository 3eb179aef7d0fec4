import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from bigbird_jax.text.rouge import rouge
from bigbird_jax.text.sentences import lead, split_sentences
from bigbird_jax.text.tokenizer import Tokenizer
from tests.study.cases import records, small_tokenizer


@given(st.text())
@example("a </s> b <pad></s>")
def test_a_learned_tokenizer_spells_any_text_without_special_tokens(text):
    tokenizer = small_tokenizer()
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not {tokenizer.pad_id, tokenizer.end_id} & set(ids)


def test_learning_a_vocabulary_is_repeatable_and_shortens_text():
    again = Tokenizer.train([row["article"] for row in records(6)], 290)
    assert again.to_json() == small_tokenizer().to_json()
    assert again.vocab_size == 290
    assert len(again.encode(" cells divide slowly")) < 12


@pytest.mark.parametrize(
    "sentences",
    [
        ["It rose by 3.5 points.", "Why?", "We ask."],
        ["lower case , with spaces .", "it splits too ."],
        ["See Fig. 2 and J. Doe et al. (e.g. this).", "It is normal.", "Next."],
    ],
)
def test_sentences_end_where_a_reader_would_end_them(sentences):
    assert split_sentences(" ".join(sentences)) == sentences


@given(st.text(" .!?\nab"))
def test_splitting_loses_no_word(text):
    assert " ".join(split_sentences(text)).split() == text.split()


def test_lead_passes_over_headings():
    assert lead("Introduction\nOne. Two.\nMethods\nThree. Four.", 3) == "One.\nTwo.\nThree."
    assert lead("no full stop", 3) == "no full stop"


def test_a_line_that_wraps_does_not_end_its_sentence():
    assert lead("Title\nWe try a new\nmethod. It \nworks.", 2) == "We try a new method.\nIt works."


def test_rouge_stems_and_tells_precision_from_recall():
    scores = rouge(reference="The cats are running home", prediction="cat runs")
    assert (scores["rouge1_precision"], scores["rouge1_recall"]) == (100, 40)
    assert scores["rouge1"] == pytest.approx(400 / 7)
    assert scores["rouge2"] == 0


def test_lsum_sees_sentences_without_newlines_or_capitals():
    scores = rouge("One two three. Four five six.", "four five six. one two three.")
    assert (scores["rougeL"], scores["rougeLsum"]) == (50, 100)


def test_an_unused_special_token_need_not_fit_the_model():
    backend = tokenizers.Tokenizer.from_str(small_tokenizer().to_json())
    backend.add_special_tokens(["<mask>"])
    assert (Tokenizer(backend).vocab_size, Tokenizer(backend).largest_id()) == (291, 289)
