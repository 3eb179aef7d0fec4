from hypothesis import given
from hypothesis import strategies as st

from bigbird_jax.config import DataConfig
from bigbird_jax.data.batches import bucket, examples_at, make_batch
from bigbird_jax.data.documents import Document, sample
from bigbird_jax.data.tokens import tokenize
from tests.study.cases import small_tokenizer


def test_a_batch_is_cut_ended_shifted_and_padded():
    tokenizer, config = small_tokenizer(), DataConfig("", 8, 4, 1)
    documents = [Document("", "1", "2"), Document("", "3" * 20, "45678")]
    batch = make_batch(tokenize(documents, tokenizer, "#"), tokenizer, config)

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
    stream = [d for step in range(size) for d in examples_at(step, range(size), count, seed)]
    for start in range(0, len(stream), size):
        assert sorted(stream[start : start + size]) == list(range(size))


def test_the_order_changes_with_the_epoch_and_the_seed():
    orders = [examples_at(epoch, range(50), 50, seed) for epoch in (0, 1) for seed in (0, 1)]
    assert len(set(map(tuple, orders))) == 4


def test_a_larger_sample_begins_with_the_smaller_one():
    few, all_, other = (list(sample(range(50), *rule)) for rule in ((5, 0), (0, 0), (5, 1)))
    assert few == all_[:5] != other
