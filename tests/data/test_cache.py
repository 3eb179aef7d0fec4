import tracemalloc

import pytest

from bigbird_jax.config import DataConfig
from bigbird_jax.data import tokens
from bigbird_jax.data.corpus import digest, load_corpus
from bigbird_jax.data.documents import Document
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.text.tokenizer import Tokenizer
from tests.study.cases import json_lines, records, small_tokenizer, write_corpus


@pytest.fixture
def load(tmp_path):
    write_corpus(tmp_path / "corpus")
    return lambda name="corpus", **settings: load_corpus(
        DataConfig(str(tmp_path / name), **settings), tmp_path / "cache"
    )


def as_lists(examples):
    return [(list(source), list(target)) for source, target in examples]


def test_cached_tokens_are_the_tokenizers_and_are_made_once(load, monkeypatch):
    monkeypatch.setattr(tokens, "CHARACTERS_AT_ONCE", 1000)
    tokenizer, documents = small_tokenizer(), load().splits["train"]
    wanted = [
        (tokenizer.encode(f"go: {d.article}"), tokenizer.encode(d.summary)) for d in documents
    ]
    assert as_lists(tokens.training_examples(load(), tokenizer, "go: ")) == wanted
    monkeypatch.setattr(Tokenizer, "encode_all", None)
    assert as_lists(tokens.training_examples(load(max_input_length=9), tokenizer, "go: ")) == wanted


def test_the_cache_notices_other_data_another_tokenizer_and_another_prefix(load, tmp_path):
    def examples(tokenizer=None, prefix=""):
        return as_lists(tokens.training_examples(load(), tokenizer or small_tokenizer(), prefix))

    before, path = examples(), tmp_path / "corpus/train.jsonl"
    assert examples(tokens.learned_tokenizer(load(), 270)) != before
    assert examples(prefix="go: ") != before
    path.write_text(path.read_text().replace("cells", "bells", 1))
    assert examples()[0] != before[0]
    assert examples()[1:] == before[1:]


def test_the_cache_notices_a_shard_that_moves_between_splits(load, tmp_path):
    for number, split in enumerate(["train", "train", "validation"]):
        (tmp_path / "shards" / split).mkdir(parents=True, exist_ok=True)
        (tmp_path / f"shards/{split}/{number}.jsonl").write_text(json_lines(records(1)))
    assert len(load("shards").splits["train"]) == 2
    (tmp_path / "shards/train/1.jsonl").rename(tmp_path / "shards/validation/1.jsonl")
    assert len(load("shards").splits["train"]) == 1


def test_a_failed_or_damaged_entry_is_built_again(load, tmp_path):
    (tmp_path / "bad.jsonl").write_text(
        "[" + ",".join(json_lines(records(3)).splitlines(True)) + "{"
    )
    with pytest.raises(UserError, match="line 4"):
        load("bad.jsonl")
    assert [path.name for path in (tmp_path / "cache").iterdir()] == [".documents.lock"]
    path = load().path
    path.write_bytes(path.read_bytes()[:5000])
    assert len(load().splits["train"]) == 6


def test_a_lone_file_is_split_by_a_seeded_hash_of_each_article(load, tmp_path):
    rows = records(400)
    (tmp_path / "a.jsonl").write_text(json_lines(rows))
    copies = [row | {"id": "copy", "article": row["article"].upper()} for row in rows]
    (tmp_path / "b.jsonl").write_text(json_lines(copies + rows[::-1]))

    def test_ids(*arguments, **settings):
        return sorted(document.id for document in load(*arguments, **settings).splits["test"])

    ids = test_ids("a.jsonl")
    assert 25 < len(ids) < 55
    assert sum(map(len, load("a.jsonl").splits.values())) == 400
    assert test_ids("b.jsonl") == ["copy"] * len(ids) + ids
    assert test_ids("a.jsonl", split_seed=1) != ids


def test_skipped_documents_are_reported_from_the_cache_too(load, tmp_path):
    with (tmp_path / "corpus/test.jsonl").open("a") as file:
        file.write('{"article": " ", "abstract": null}')
    for _ in range(2):
        assert any("Skipped 1 in test" in note and "line 5" in note for note in load().notes)


def test_papers_in_both_splits_are_counted_however_they_are_cased(load, tmp_path):
    copies = [row | {"article": row["article"].upper()} for row in records(2, "train")]
    (tmp_path / "corpus/test.jsonl").write_text(json_lines(copies + records(3, "test")))
    corpus = load()
    assert corpus.count_in_training(corpus.splits["test"]) == 2
    assert corpus.count_in_training(corpus.splits["validation"]) == 0


def test_the_fingerprint_of_documents_is_the_one_that_stored_runs_hold():
    assert digest([Document("a", "Caf\u00e9.", "b", "title")]) == "58d86949644bd5cb"


def test_reading_does_not_hold_the_corpus_in_memory(load, tmp_path):
    (tmp_path / "corpus/train.jsonl").write_text(
        json_lines([{"text": "a" * 50_000, "summary": "b"}] * 400)
    )
    tracemalloc.start()
    count = sum(1 for _ in load().splits["train"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 400
    assert peak < 400 * 50_000 / 10


def test_aclsum_accounts_for_all_its_papers_and_states_its_terms(tmp_path):
    corpus = load_corpus(DataConfig("aclsum"), tmp_path)
    skipped = sum(int(note.split()[1]) for note in corpus.notes if note.startswith("Skipped"))
    assert ([len(split) for split in corpus.splits.values()], skipped) == ([100, 50, 97], 3)
    assert "BY-NC-SA" in " ".join(corpus.notes)
