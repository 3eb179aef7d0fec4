import textwrap

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from bigbird_jax.metrics.rouge import best_rouge, rouge
from bigbird_jax.text.sentences import lead, split_sentences, whole_sentences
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
        ['The warden said "the pond froze."', "Then it thawed again."],
        ["The pond froze across the U.S. border in May.", "Then it thawed."],
        ["We (1) grew E. coli and (2) saw them divide.", "Then we studied cancer.", "Mice ran."],
        ["the cells divide.", "we show it."],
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


def test_a_list_without_full_stops_keeps_its_lines():
    assert split_sentences("Cells grow\nthen stop") == ["Cells grow", "then stop"]


def test_a_wrapped_line_may_go_on_with_a_capital_or_a_number():
    text = "We found that the gene is not needed in\nDrosophila wings. It is needed in\n12 others."
    assert split_sentences(text) == [
        "We found that the gene is not needed in Drosophila wings.",
        "It is needed in 12 others.",
    ]


WORDS = st.sampled_from(["cells", "in", "Drosophila", "12", "E. coli", "(Fig. 2)", "the", "DNA"])
SENTENCES = st.lists(WORDS, min_size=12, max_size=30).map(lambda x: f"We saw {' '.join(x)} grow.")
PARAGRAPHS = st.lists(SENTENCES, min_size=3, max_size=5)


@given(st.lists(PARAGRAPHS, min_size=1, max_size=3), st.integers(35, 100), st.sampled_from([1, 2]))
def test_a_paper_has_the_same_sentences_however_it_is_wrapped(paragraphs, width, breaks):
    blocks = [x for sentences in paragraphs for x in ("Results", " ".join(sentences))]
    text = ("\n" * breaks).join(textwrap.fill(block, width) for block in blocks)
    assert split_sentences(text) == [x for each in paragraphs for x in ("Results", *each)]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("it grew . it then", "it grew ."),
        ("It grew.\nIt rose. See Fig.", "It grew.\nIt rose."),
        ('It grew. He said "so."', 'It grew. He said "so."'),
        ("It never ends", "It never ends"),
        ("", ""),
    ],
)
def test_a_cut_summary_keeps_its_whole_sentences(text, wanted):
    assert whole_sentences(text) == wanted


def ascii_tokenizer(*special):
    """Like T5's, it lacks "<" and most that is not ASCII, and drops what it lacks."""
    letters = [x for x in map(chr, range(33, 127)) if x not in "<^~{}\\"] + ["\u2581", "\u00f3"]
    pieces = [(x, -1.0) for x in ("<pad>", "</s>", "<unk>", *special, *letters)]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 2))
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_special_tokens(["<pad>", "</s>", "<unk>", *special])
    return backend


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("aged <40, 5 \u03bcg", "aged less than 40, 5 microg"),
        ("\u03b2-carotene, TNF\u03b1 and \u03bc", "beta-carotene, TNF alpha and mu"),
        ("\u2264 8, 6 \u00b1 2, a \u2260 b", "at most 8, 6 +/- 2, a not equal to b"),
        ("Co\u0301rdoba, Medell\u00edn", "C\u00f3rdoba, Medellin"),
        ("10\u00b2 or 10\u207b\u00b3 or 1\u00bd", "10**2 or 10**-3 or 1 1/2"),
        ("a \u732b\u732b and \u03bb\u03cc\u03b3\u03bf\u03c2", "a [?] and [?]"),
    ],
)
def test_what_a_tokenizer_lacks_is_spelled_or_marked(text, wanted):
    tokenizer = Tokenizer(ascii_tokenizer())
    assert tokenizer.decode(tokenizer.encode(text)) == wanted
    assert (tokenizer.unspelled_share(text) > 0) == ("[?]" in wanted)


@given(st.text())
def test_no_text_reaches_a_model_as_the_unknown_token(text):
    assert 2 not in Tokenizer(ascii_tokenizer()).encode(text)


def test_pegasuss_line_break_and_the_unknown_token_show_in_the_output():
    backend = ascii_tokenizer("<n>")
    ids = list(map(backend.token_to_id, ["a", "<n>", "b", "<unk>", "</s>"]))
    assert Tokenizer(backend).decode(ids) == "a\nb[?]"


def test_the_best_of_several_references_gives_every_score():
    references = ["Ice came early.", "The pond froze.", "The pond."]
    assert best_rouge(references, "The pond froze.") == (1, rouge(references[1], references[1]))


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
