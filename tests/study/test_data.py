import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigbird_jax.config import DataConfig
from bigbird_jax.data.batches import bucket, documents_at, make_batch
from bigbird_jax.data.corpus import Document, sample
from bigbird_jax.data.sources import load_corpus
from bigbird_jax.errors import UserError
from tests.study.cases import json_lines, small_tokenizer

ROWS = [
    {"id": "a", "article": "Caf\u00e9\u2028one.", "abstract": "One."},
    {"id": 7, "article": "Two.", "abstract": "Two."},
]
TEXT = json_lines(ROWS)


def read(folder, contents, name="train.jsonl"):
    (folder / name).write_bytes(contents)
    return load_corpus(str(folder))


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("train.jsonl", TEXT.encode()),
        ("train.jsonl.gz", gzip.compress(TEXT.encode(), mtime=0)),
        ("train.jsonl.gz", TEXT.encode()),
        ("train.jsonl", TEXT.encode("utf-8-sig")),
        ("train.jsonl", TEXT.encode("utf-16")),
        ("train.jsonl", TEXT.replace("\n", "\r\n\r\n").encode()),
        ("train.jsonl", TEXT.strip().replace("abstract", "summary").encode()),
    ],
    ids=["plain", "gzip", "already unzipped", "BOM", "UTF-16", "Windows", "other names"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, contents):
    wanted = [Document("a", "Caf\u00e9\u2028one.", "One."), Document("7", "Two.", "Two.")]
    assert read(tmp_path, contents, name).splits == {"train": wanted}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TEXT.encode() + b"{oops", "train.jsonl, line 3: not JSON"),
        (b"[1]", "line 1: each line must hold an object"),
        (b'{"body": "x", "abstract": "y"}', "line 1 has no article.*'body'"),
        (b'{"article": 3, "abstract": "y"}', "article must be text"),
        (b'{"article": "caf\xe9", "abstract": "y"}', "Save it as UTF-8"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-12], "Cannot read"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, contents, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, contents)


def test_two_files_for_one_split_are_refused(tmp_path):
    read(tmp_path, TEXT.encode(), "val.jsonl")
    with pytest.raises(UserError, match="Keep one"):
        read(tmp_path, TEXT.encode(), "validation.jsonl")


def test_empty_documents_are_skipped_and_counted(tmp_path):
    corpus = read(tmp_path, (TEXT + '{"article": " ", "abstract": null}').encode())
    assert len(corpus.splits["train"]) == 2
    assert "skipped 1" in corpus.notes[0]


def test_half_a_surrogate_pair_does_not_reach_the_tokenizer(tmp_path):
    corpus = read(tmp_path, rb'{"article": ["a\ud83d", "b"], "abstract": "y"}')
    assert corpus.splits["train"] == [Document("train-1", "a\ufffd\nb", "y")]


def test_aclsum_accounts_for_all_its_papers_and_states_its_terms():
    corpus = load_corpus("aclsum")
    kept = {document.id for split in corpus.splits.values() for document in split}
    left_out = " ".join(corpus.notes[1:]).count("-")
    assert len(kept) == sum(map(len, corpus.splits.values())) > 240
    assert 0 < 250 - len(kept) <= left_out
    assert "BY-NC-SA" in corpus.notes[0]


def test_a_batch_is_cut_ended_shifted_and_padded():
    tokenizer, config = small_tokenizer(), DataConfig("", 8, 4, 1, prefix="#")
    batch = make_batch([Document("", "1", "2"), Document("", "3" * 20, "45678")], tokenizer, config)

    def spell(rows):
        marks = {tokenizer.pad_id: "_", tokenizer.end_id: "$"}
        return [
            "".join(marks.get(i) or tokenizer.decode([i]) for i in row) for row in rows.tolist()
        ]

    assert spell(batch.source_BxS) == ["#1$_____", "#333333$"]
    assert spell(batch.target_BxT) == ["2$__", "4567"]
    assert spell(batch.previous_BxT) == ["_2$_", "_456"]
    assert batch.source_mask_BxS.sum(1).tolist() == [3, 8]
    assert batch.target_mask_BxT.sum(1).tolist() == [2, 4]


def test_a_short_paper_gets_a_short_bucket():
    config = DataConfig(max_input_length=2048, num_buckets=3)
    assert [bucket(n, config) for n in (1, 512, 513, 1025, 2048)] == [512, 512, 1024, 2048, 2048]


@given(size=st.integers(1, 12), count=st.integers(1, 20), seed=st.integers(0, 2**31 - 1))
def test_each_epoch_holds_every_document_once(size, count, seed):
    stream = [d for step in range(size) for d in documents_at(step, range(size), count, seed)]
    for start in range(0, len(stream), size):
        assert sorted(stream[start : start + size]) == list(range(size))


def test_the_order_changes_with_the_epoch_and_the_seed():
    orders = [documents_at(epoch, range(50), 50, seed) for epoch in (0, 1) for seed in (0, 1)]
    assert len(set(map(tuple, orders))) == 4


def test_a_larger_sample_begins_with_the_smaller_one():
    assert sample(range(50), 5, 0) == sample(range(50), 0, 0)[:5] != sample(range(50), 5, 1)
