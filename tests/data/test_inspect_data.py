import json

import PIL.Image
import pytest

from experiments import inspect_data
from tests.data.test_text import ascii_tokenizer
from tests.study.cases import json_lines, small_tokenizer

LONG = "one two three four five six seven eight nine"
SPLITS = {
    "train": [
        ("The cats sleep xqzv.", "Cats fly."),
        ("the CATS sleep,  xqzv", "Cats sleep."),
        (f"So {LONG} ten.", LONG),
        ("", "Empty."),
    ],
    "test": [("The cats sleep xqzv!", "\u732b\u5728\u7761\u89c9")],
}


@pytest.fixture
def inspect(tmp_path, capsys):
    for split, pairs in SPLITS.items():
        rows = [{"article": article, "abstract": summary} for article, summary in pairs]
        (tmp_path / f"{split}.jsonl").write_text(json_lines(rows))

    def run(name, *flags):
        assert inspect_data.main([str(tmp_path / name), *map(str, flags)]) == 0
        return capsys.readouterr()

    return run


def test_each_figure_is_what_counting_by_hand_gives(inspect):
    out, error = inspect("", "--json", "--length", 4)
    found = json.loads(out)
    wanted = {
        "documents": 3,
        "article_words": 19,
        "summary_words": 13,
        "skipped": 1,
        "cut_off_share": 1 / 3,
        "english_share": 17 / 19,
        "summary_in_article_share": 12 / 13,
        "duplicates": 1,
        "leaked_summaries": 2,
        "unreadable_by_rouge": 0,
    }
    assert {key: found["splits"]["train"][key] for key in wanted} == wanted
    assert found["splits"]["train"]["article_length"]["median"] == 4
    assert found["overlap"] == {"train/test": 1}
    assert "In test, 1 of 1 summaries are in a script that ROUGE cannot read" in error


def test_a_lone_file_is_the_split_all_and_length_may_be_in_tokens(inspect, tmp_path):
    (tmp_path / "tokenizer.json").write_text(small_tokenizer().to_json())
    out, _ = inspect("train.jsonl", "--json", "--length", 4, "--tokenizer", tmp_path)
    assert {k: v["cut_off_share"] for k, v in json.loads(out)["splits"].items()} == {"all": 1}


def test_what_the_tokenizer_cannot_spell_is_counted(inspect, tmp_path):
    (tmp_path / "tokenizer.json").write_text(ascii_tokenizer().to_str())
    rows = [{"article": x, "abstract": "b"} for x in ("a \u732b\u732b", "\u03b2 <4")]
    (tmp_path / "a.jsonl").write_text(json_lines(rows))
    out, error = inspect("a.jsonl", "--json", "--tokenizer", tmp_path)
    facts = json.loads(out)["splits"]["all"]
    assert (facts["unspelled_share"], facts["unspelled_articles"]) == (0.25, 1)
    assert "cannot spell" in error


def test_the_table_and_the_plot_cope_with_an_empty_split(inspect, tmp_path):
    (tmp_path / "validation.jsonl").touch()
    out, error = inspect("", "--plot", tmp_path / "lengths.png")
    assert out.splitlines()[1].split() == ["documents", "3", "0", "1"]
    assert "no documents in validation" in error
    assert len(set(PIL.Image.open(tmp_path / "lengths.png").convert("L").tobytes())) > 2
