import io
import json
import shutil
import sys

import jax
import nbclient
import nbformat
import pytest
import sentencepiece

import bigbird_jax
from bigbird_jax.config import build_config
from bigbird_jax.decoding.search import search
from bigbird_jax.models.pretrained.spiece import from_spiece
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.systems import generating
from bigbird_jax.systems.base import Summary
from bigbird_jax.systems.summarizer import SummarizerWarning
from bigbird_jax.systems.transformer import EncoderDecoder
from bigbird_jax.text.tokenizer import Tokenizer
from experiments import summarize
from tests.study.cases import ROOT, json_lines, records, small_tokenizer, write_corpus

TEXT = "Cells grow under light, and we show that they divide slowly."


def test_a_checkpoints_own_generation_file_wins_and_what_is_ignored_is_named(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["task_specific_params"] = {"summarization": {"num_beams": 4, "length_penalty": 2.0}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"num_beams": 8, "repetition_penalty": 2}')
    with pytest.warns(SummarizerWarning, match="not followed: repetition_penalty"):
        decode = bigbird_jax.Summarizer(folder).config.decode
    assert (decode.beams, decode.length_penalty) == (8, 2)


@pytest.mark.parametrize("offset", [0, 103])
def test_a_sentencepiece_model_gives_its_own_ids_after_the_offset(offset, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(row["article"] for row in records(6)),
        model_prefix=tmp_path / "spiece",
        user_defined_symbols=["<n>"],
        minloglevel=2,
        **{"vocab_size": 40, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    text, path = "Cells  divide\nslowly.<n>We \u732b grow.", tmp_path / "spiece.model"
    ids = sentencepiece.SentencePieceProcessor(str(path)).encode(text)
    tokenizer = Tokenizer(from_spiece(path, offset))
    assert tokenizer.encode(text) == [i + offset for i in ids]
    assert tokenizer.decode([*tokenizer.encode(text), 1]) == "Cells divide slowly.\nWe [?] grow."


def test_good_files_get_summaries_beside_bad_ones_and_cuts_are_reported(
    model, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Cells.")))
    rows = [records(1)[0], {"article": ""}, {"article": "Cells."}]
    (tmp_path / "a.jsonl").write_text(json_lines(rows))
    names = [str(tmp_path / "missing.txt"), str(tmp_path / "a.jsonl"), "-"]
    flags = ["--model", str(model), "--json", "--max-input-length=32"]
    assert summarize.main([*flags, *names]) == 2
    out, error = capsys.readouterr()
    long, short, piped = map(json.loads, out.splitlines())
    assert (long["id"], long["input_tokens"], long["output_tokens"]) == ("paper0", 32, 6)
    assert short["summary"] == piped["summary"] != ""
    assert long["compile_seconds"] > piped["compile_seconds"] == 0
    assert f"line 1: Truncated to the first 32 of {long['article_tokens']} tokens" in error
    assert error.count("Truncated") == 1
    assert "missing.txt" in error
    assert "line 2: the article is empty" in error


def test_a_short_text_is_not_held_to_the_minimum_length_unless_asked(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"min_new_tokens": 20, "max_new_tokens": 40}')

    def lengths(**options):
        summarizer = bigbird_jax.Summarizer(folder, **options)
        # A model that would end at once, whatever it reads.
        end = jax.nn.one_hot(small_tokenizer().end_id, 290)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(generating, "search", lambda step, *x: search(ending(step, end), *x))
            return [summarizer.summarize(text).output_tokens for text in ("Cells.", TEXT * 3)]

    def ending(step, end):
        return lambda *x: ((out := step(*x))[0] + 100 * end, out[1])

    assert lengths() == [0, 20]
    with pytest.warns(SummarizerWarning) as caught:
        assert lengths(min_length=30) == [30, 30]
    assert ["invented" in str(x.message) for x in caught] == [True]


@pytest.mark.parametrize(("tokens", "wanted"), [(6, "Cells grow."), (5, "Cells grow. They")])
def test_only_a_summary_that_the_limit_cut_loses_its_last_words(model, monkeypatch, tokens, wanted):
    details = {"article_tokens": 9, "input_tokens": 9, "output_tokens": tokens, "encode_seconds": 0}
    monkeypatch.setattr(
        EncoderDecoder, "summarize", lambda *_: Summary("Cells grow. They", details)
    )
    monkeypatch.setattr(Tokenizer, "unspelled_share", lambda *_: 0.5)
    with pytest.warns(SummarizerWarning) as caught:
        assert bigbird_jax.Summarizer(model).summarize(TEXT).text == wanted
    assert "cannot spell 50%" in str(caught[0].message)
    assert ["limit of 6 tokens" in str(x.message) for x in caught[1:]] == [True] * (tokens == 6)


def test_an_untuned_aft_conversion_warns(model):
    with pytest.warns(SummarizerWarning, match="not meant to be used"):
        summarizer = bigbird_jax.Summarizer(model, "aft_sparse@attention.block_size=8", beams=2)
    assert (summarizer.config.attention.block_size, summarizer.config.decode.beams) == (8, 2)
    assert summarizer.summarize(TEXT).output_tokens == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention": "bays"}, "Did you mean bayes"),
        ({"min_length": 50}, "above decode.max_length"),
    ],
)
def test_senseless_options_are_refused(model, arguments, message):
    with pytest.raises(UserError, match=message):
        bigbird_jax.Summarizer(model, **arguments)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_fine_tuned_run_needs_neither_its_checkpoint_nor_its_corpus(model, tmp_path):
    copy = tmp_path / "model"
    copy.symlink_to(model)
    settings = {
        "arms": ("aft",),
        "quick_compile": True,
        "model.init": str(copy),
        "data": {"source": str(write_corpus(tmp_path / "corpus")), "max_input_length": 256},
        "train.steps": 2,
        "decode": {"min_length": 6, "max_length": 6},
    }
    (run,) = bigbird_jax.run_grid(build_config(settings), tmp_path / "work")["runs"]
    assert run["status"] == "finished", run["error"]
    copy.unlink()
    folder = (tmp_path / "work/aft/seed_0").rename(tmp_path / "elsewhere")
    wanted = json.loads((folder / "predictions.jsonl").read_text().splitlines()[0])
    article = next(row["article"] for row in records(4, "test") if row["id"] == wanted["id"])
    assert bigbird_jax.Summarizer(folder).summarize(article).text == wanted["prediction"]
    with pytest.raises(UserError, match="trained with the mixer aft"):
        bigbird_jax.Summarizer(folder, "full")


@pytest.mark.slow
@pytest.mark.thorough
def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("TINY", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "bayes: 19 rows picked block 5" in printed
    assert "Summary: " in printed
    assert any("image/png" in output.get("data", {}) for output in outputs)
