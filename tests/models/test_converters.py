"""Each family's logits and beam search against Hugging Face's."""

import dataclasses
import json
import os

import numpy as np
import pytest

from bigbird_jax import Summarizer
from bigbird_jax.config import DataConfig
from bigbird_jax.data import batches
from bigbird_jax.data.aclsum import aclsum_source
from bigbird_jax.data.tokens import tokenize
from bigbird_jax.decoding.constraints import Marks
from bigbird_jax.models.pretrained import find_pretrained
from bigbird_jax.models.pretrained.generation import decode_config
from bigbird_jax.models.transformer import ModelSpec
from bigbird_jax.runtime.errors import UserError
from tests.models.cases import generate, logits_of, make_batch
from tests.models.peers import peer, their_logits
from tests.study.cases import small_tokenizer

pytestmark = pytest.mark.peers

T5 = {
    "d_model": 16,
    "d_kv": 4,
    "d_ff": 24,
    "num_heads": 3,
    "num_layers": 2,
    "decoder_start_token_id": 0,
}
BART = {
    "d_model": 16,
    "max_position_embeddings": 64,
    "encoder_layers": 2,
    "decoder_layers": 1,
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
}
TINY = {
    "T5": T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "Bart": BART,
    "Pegasus": BART | {"activation_function": "relu", "scale_embedding": True},
    "BigBirdPegasus": BART | {"block_size": 4, "num_random_blocks": 2},
}


def tiny(family, folder, generation=None, **saving):
    """A model with no weight at its initial 0 or 1, which ends its summaries at varied lengths."""
    torch, transformers = peer("torch"), peer("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(vocab_size=300, **TINY[family])
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    if family == "T5":
        model.lm_head.weight = torch.nn.Parameter(torch.zeros(300, 16))
    for name, tensor in model.named_parameters():
        if tensor.requires_grad:
            tensor.data = 0.3 * torch.randn_like(tensor) + ("norm" in name and "weight" in name)
    if family != "T5":
        model.final_logits_bias.normal_()[0, 12:] -= 9
        model.final_logits_bias[0, config.eos_token_id] = 5 if generation else 1.5
    model.generation_config.update(**generation or {"num_beams": 3, "max_length": 12})
    model.save_pretrained(folder, **saving)
    (folder / "tokenizer.json").write_text(small_tokenizer().to_json())
    return model


def assert_same_logits(theirs, ours, batch):
    got = logits_of(ModelSpec(ours.shape, ours.attention, 1, 1), ours.params(), batch)
    np.testing.assert_allclose(got, their_logits(theirs, batch), atol=1e-3)


def assert_same_summaries(theirs, ours, batch, **task):
    source, mask = (peer("torch").tensor(x).long() for x in batch[:2])
    wanted = theirs.generate(source, attention_mask=mask, **task)[:, 1:].tolist()
    tokenizer, spec = ours.tokenizer, ModelSpec(ours.shape, ours.attention, 1, 1)
    marks = Marks(tokenizer.start_id, tokenizer.end_id, ours.settings.get("forced_bos_token_id"))
    got = generate(spec, ours.params(), batch, decode_config(ours.settings), marks).tolist()

    def until_the_end(rows):
        return [row[: [*row, marks.end].index(marks.end)] for row in rows]

    assert until_the_end(got) == until_the_end(wanted)
    return until_the_end(got)


@pytest.mark.parametrize("family", TINY)
def test_a_small_random_model_of_each_family_matches(family, tmp_path):
    theirs = tiny(family, tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    ours, batch = find_pretrained(str(tmp_path)), make_batch((58, 29, 50), (20, 7, 9))
    assert_same_logits(theirs, ours, batch)
    assert any(assert_same_summaries(theirs, ours, batch))


def test_bigbird_pegasus_matches_with_fixed_padding_and_where_it_turns_dense(tmp_path):
    theirs, ours = tiny("BigBirdPegasus", tmp_path), find_pretrained(str(tmp_path))
    padded = make_batch((56, 41))
    padded = type(padded)(*(x[1:] for x in padded))
    attention = dataclasses.replace(ours.attention, graph="huggingface_padded")
    got = logits_of(ModelSpec(ours.shape, attention, 1, 1), ours.params(), padded)
    np.testing.assert_allclose(got, their_logits(theirs, padded), atol=1e-3)
    assert_same_logits(theirs, ours, make_batch((37, 20)))
    assert_same_logits(theirs, ours, make_batch((36, 20)))


def test_bart_summarizes_as_hugging_face_does_and_can_read_past_its_positions(tmp_path):
    theirs = tiny("Bart", tmp_path, {"num_beams": 2, "max_length": 9, "forced_bos_token_id": 70})
    tokenizer, text = small_tokenizer(), "Cells grow slowly. " * 400
    with pytest.warns(UserWarning, match="the first 64 of"):
        got = Summarizer(tmp_path).summarize(text).text
    ids = theirs.generate(peer("torch").tensor([[*tokenizer.encode(text)[:63], 2]]))[0, 1:].tolist()
    assert got == tokenizer.decode(ids[: ids.index(2)]).strip() != ""
    result = Summarizer(tmp_path, "bigbird", max_input_length=4096).summarize(text)
    assert result.input_tokens == result.article_tokens > 2048


def test_each_way_of_stopping_matches_on_a_batch_where_they_all_differ(tmp_path):
    settings = {"num_beams": 3, "min_length": 3, "max_length": 16, "length_penalty": 1.5}
    settings |= {"no_repeat_ngram_size": 2, "forced_bos_token_id": 0}
    batch, outputs = make_batch(range(3, 27), [2] * 24), set()
    for stopping in (True, False, "never"):
        folder = tmp_path / str(stopping)
        theirs = tiny("Bart", folder, settings | {"early_stopping": stopping})
        outputs.add(str(assert_same_summaries(theirs, find_pretrained(str(folder)), batch)))
    assert len(outputs) == 3


@pytest.mark.parametrize(("zipped", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_pytorchs_own_files_are_read_whole_or_in_shards(zipped, dtype, tmp_path):
    torch, theirs = peer("torch"), tiny("BigBirdPegasus", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    weights = theirs.to(getattr(torch, dtype)).state_dict()
    # A view, with an offset and strides of its own.
    name = "model.encoder.layers.0.fc1.weight"
    weights[name] = torch.stack([weights[name].t()] * 2)[1].t()
    files = {key: "pytorch_model.bin" if zipped else f"part-{len(key) % 2}.bin" for key in weights}
    for file in set(files.values()):
        part = type(weights)((k, x) for k, x in weights.items() if files[k] == file)
        part._metadata = weights._metadata
        torch.save(part, tmp_path / file, _use_new_zipfile_serialization=zipped)
    if not zipped:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_logits(theirs.float(), find_pretrained(str(tmp_path)), make_batch())
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-200])
    with pytest.raises(UserError, match="Cannot read"):
        find_pretrained(str(tmp_path))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_names_code_is_refused_and_not_run(zipped, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    tiny("Bart", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    path = tmp_path / "pytorch_model.bin"
    peer("torch").save({"x": Payload()}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match=r"mkdir, which is no tensor"):
        find_pretrained(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        pytest.param("google/flan-t5-small", marks=pytest.mark.thorough),
        pytest.param("facebook/bart-base", marks=pytest.mark.thorough),
        pytest.param(
            "facebook/bart-large-cnn",
            marks=pytest.mark.skipif("LARGE_PEERS" not in os.environ, reason="set LARGE_PEERS=1"),
        ),
    ],
)
@pytest.mark.usefixtures("_optimised")
def test_real_weights_match_with_their_own_generation_settings(name):
    transformers, ours = peer("transformers"), find_pretrained(name)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    assert ours.prefix.strip() == ("summarize:" if "t5" in name else "")
    first, second, *_ = aclsum_source().splits["validation"]()
    papers = [
        first._replace(article=first.article[:700]),
        second._replace(article=second.article[:300]),
    ]
    examples = tokenize(papers, ours.tokenizer, ours.prefix)
    batch = batches.make_batch(examples, ours.tokenizer, DataConfig("", 256, 24))
    wanted = transformers.AutoTokenizer.from_pretrained(name)(ours.prefix + papers[0].article)
    assert batch.source_BxS[0][batch.source_mask_BxS[0]].tolist() == wanted.input_ids
    assert_same_logits(theirs, ours, batch)
    task = dict(
        (getattr(theirs.config, "task_specific_params", None) or {}).get("summarization", {})
    )
    task.pop("prefix", None)
    assert all(assert_same_summaries(theirs, ours, batch, **task))
