"""A run's export, against `transformers` and against our own reader of its format."""

import dataclasses
import errno
import json

import numpy as np
import pytest

from bigbird_jax.attention.mixers import softmax
from bigbird_jax.config import RunConfig, fields
from bigbird_jax.config.systems import system_class
from bigbird_jax.decoding.constraints import Marks
from bigbird_jax.models.pretrained import find_pretrained
from bigbird_jax.models.pretrained.generation import decode_config
from bigbird_jax.runtime import files, records
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.systems.card import ModelCard
from bigbird_jax.systems.export import export_run
from bigbird_jax.training.checkpoints import Checkpoints
from bigbird_jax.training.step import initial_state
from experiments import export
from tests.models.cases import BART, T5, VASWANI, generate, logits_of, make_batch, random_params
from tests.models.peers import peer, their_logits
from tests.study.cases import small_tokenizer

BART = dataclasses.replace(BART, norm_epsilon=1e-5, activation="gelu")
PEGASUS = dataclasses.replace(
    BART, norm_position="pre", embedding_norm=False, positions="sinusoidal_halves"
)
SHAPES = {
    "t5": T5,
    "flan-t5": dataclasses.replace(
        T5, gated_mlp=True, activation="gelu_tanh", tie_embeddings=False, scale_logits=False
    ),
    "bart": BART,
    "pegasus": PEGASUS,
    "bigbird_pegasus": dataclasses.replace(PEGASUS, positions="learned", bias_free_attention=True),
}
# Longer than the 16 positions that these shapes begin with, and unequal.
SETTINGS = {"data.max_input_length": 64, "data.max_target_length": 24, "train.steps": 0}
SEARCH = {"beams": 2, "min_length": 3, "max_length": 9, "no_repeat_ngram": 2, "force_end": True}
SEARCH |= {"length_penalty": 1.5, "penalty_form": "power", "stopping": "early"}
SPARSE = {"attention.block_size": 4, "attention.num_extra": 2}


def write_run(folder, shape=T5, changes=None):
    """A run with random weights. Returns its config, its model and those weights."""
    config = RunConfig()
    search = {f"decode.{name}": value for name, value in SEARCH.items()}
    for name, value in (SETTINGS | search | (changes or {})).items():
        config = fields.replace(config, name, value)
    shape = dataclasses.replace(shape, vocab_size=small_tokenizer().vocab_size)
    folder.mkdir(parents=True)
    records.write_record(folder / "run.json", {"config": dataclasses.asdict(config), "seed": 0})
    ModelCard(shape, small_tokenizer(), "in short: ", 5).save(folder)
    spec = system_class(config).spec_for(shape, config, 0)
    params = random_params(spec)
    Checkpoints(folder / "checkpoints").save(initial_state(config.train, params), {})
    return config, spec, params


@pytest.mark.peers
@pytest.mark.parametrize("family", SHAPES)
def test_transformers_gives_the_runs_tokens_logits_and_summaries(family, tmp_path):
    transformers, torch, out = peer("transformers"), peer("torch"), tmp_path / "out"
    graph = SPARSE | {"attention.graph": "huggingface"} if family == "bigbird_pegasus" else {}
    config, spec, params = write_run(tmp_path / "run", SHAPES[family], graph)
    assert export_run(tmp_path / "run", out) == []
    model, loading = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        out, output_loading_info=True
    )
    assert not any(loading.values()), loading
    batch, tokenizer = make_batch((58, 29)), small_tokenizer()
    np.testing.assert_allclose(
        their_logits(model, batch), logits_of(spec, params, batch), atol=1e-3
    )

    source, mask = (torch.tensor(x).long() for x in batch[:2])
    theirs = model.generate(source, attention_mask=mask)[:, 1:].tolist()
    ours = generate(spec, params, batch, config.decode, Marks(0, tokenizer.end_id, 5)).tolist()
    assert [x[: x.index(1)] for x in theirs] == [x[: x.index(1)] for x in ours]

    text, exported = "Cells grow , naïvely.", transformers.AutoTokenizer.from_pretrained(out)
    ids = [*tokenizer.encode(text), tokenizer.end_id]
    assert exported(text) == {"input_ids": ids, "attention_mask": [1] * len(ids)}
    assert exported.decode(ids, skip_special_tokens=True) == text
    assert (exported.pad_token_id, exported.model_max_length) == (tokenizer.pad_id, 64)


def test_an_export_reads_back_as_it_was_and_is_written_whole_or_not_at_all(tmp_path, monkeypatch):
    run, out = tmp_path / "work/full/seed_0", tmp_path / "exports/out"
    config, _, params = write_run(run)
    with pytest.raises(UserError, match="full/seed_0"):
        export_run(tmp_path / "work", out)

    def no_room_for_weights(path, content):
        if path.suffix == ".safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_bytes(content)

    with monkeypatch.context() as patch:
        patch.setattr(files, "write_bytes", no_room_for_weights)
        with pytest.raises(OSError, match="No space"):
            export_run(run, out)
    assert not any(out.parent.iterdir())

    out.mkdir()
    assert export.main([str(run), str(out)]) == 0
    found = find_pretrained(str(out))
    np.testing.assert_equal(found.params(), {k: np.asarray(x) for k, x in params.items()})
    assert (found.prefix, decode_config(found.settings)) == ("in short: ", config.decode)

    (out / "config.json").write_text("mine")
    for taken in (out, out / "config.json"):
        with pytest.raises(UserError, match="nothing is overwritten"):
            export_run(run, taken)
    assert (out / "config.json").read_text() == "mine"


def sharper(q, k, v, bias, visible):
    return softmax(2 * q, k, v, bias, visible)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"attention.graph": "bayes"}, ["graph bayes"]),
        ({"attention.graph": "huggingface"}, ["graph huggingface"]),
        ({"attention.graph": "examples.learned_gate:Gate"}, ["graph examples", "left out"]),
        ({"attention.mixer": f"{__name__}:sharper"}, ["sharper"]),
        ({"train.steps": 5, "extract.method": "tfidf"}, ["0 of 5", "tfidf"]),
        ({"decode.penalty_form": "gnmt"}, ["gnmt"]),
    ],
)
def test_what_transformers_will_do_otherwise_is_said(changes, words, tmp_path):
    write_run(tmp_path / "run", T5, changes)
    notes = export_run(tmp_path / "run", tmp_path / "out")
    assert all(word in note for word, note in zip(words, notes, strict=True))
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "t5"


@pytest.mark.parametrize(
    ("shape", "changes", "message"),
    [
        (T5, {"attention.mixer": "aft"}, "mean nothing"),
        (T5, {"attention.mixer": "examples.linear_mixer:LinearAttention"}, "mixer/projection"),
        (VASWANI, {}, "no model of this architecture"),
        (dataclasses.replace(T5, scale_queries=True), {}, "T5: .*: scale_queries=False.$"),
        (VASWANI, {"system": "dmca", "dmca.layers": "F"}, "system dmca"),
    ],
)
def test_weights_that_would_be_meaningless_there_are_refused(shape, changes, message, tmp_path):
    write_run(tmp_path / "run", shape, changes)
    with pytest.raises(UserError, match=message):
        export_run(tmp_path / "run", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
