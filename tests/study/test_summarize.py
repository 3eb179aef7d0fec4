import gzip
import io
import json
import shutil
import sys

import nbclient
import nbformat
import numpy as np
import pypdf
import pytest
import sentencepiece
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

import bigbird_jax
from bigbird_jax.config import DataConfig, build_config
from bigbird_jax.data.articles import read_articles
from bigbird_jax.errors import UserError
from bigbird_jax.models.pretrained.spiece import from_spiece
from bigbird_jax.summarizer import SummarizerWarning
from bigbird_jax.text.tokenizer import Tokenizer
from experiments import summarize
from tests.study.cases import ROOT, json_lines, records, write_corpus

TEXT = "Cells grow under light, and we show that they divide slowly."


def pdf(*pages):
    file = io.BytesIO()
    with PdfPages(file) as document:
        for text in pages:
            figure = Figure()
            figure.text(0.1, 0.5, text)
            if text.startswith("Downloaded"):
                figure.figimage(np.eye(50))
            document.savefig(figure)
    return file.getvalue()


def locked_pdf():
    writer, file = pypdf.PdfWriter(clone_from=io.BytesIO(pdf(TEXT))), io.BytesIO()
    writer.encrypt("secret")
    writer.write(file)
    return file.getvalue()


def read(path, contents):
    path.write_bytes(contents)
    return list(read_articles(str(path), DataConfig(), []))


GOOD = {
    "a.txt": TEXT.encode,
    "windows.txt": lambda: f"{TEXT}\r\n".encode("utf-16"),
    "a.txt.gz": lambda: gzip.compress(TEXT.encode()),
    "a.md": lambda: (
        b"---\ntitle: x\n---\n```\ncode\n```\n\n**Cells** grow [under light](http://a.example),\n"
        b"and we `show` that they divide slowly.![figure](a.png)"
    ),
    "html.md": lambda: f'---\n\n<div align="center">\n{TEXT}\n</div>\n\n---\n'.encode(),
    "pasted.txt": lambda: f"\x12{TEXT}\x13".encode(),
    "list": lambda: json.dumps([{"text": TEXT}]).encode(),
    "a.pdf": lambda: pdf("Cells grow under light, and we show that they di-\nvide slowly."),
    "a.jsonl": lambda: json_lines([{"text": TEXT}]).encode(),
}
BAD = {
    "empty.txt is empty": lambda: b" \n",
    "empty.jsonl is empty": lambda: b"",
    "a.png is a binary file": lambda: b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    "a.csv is a table": lambda: b"article,abstract",
    "scan.pdf is a PDF with no text": lambda: pdf(
        "Downloaded from a library on the third of May", ""
    ),
    "cut.pdf cannot be read as a PDF": lambda: pdf(TEXT)[:300],
    "locked.pdf is a PDF with a password": locked_pdf,
}


@pytest.mark.parametrize("name", GOOD)
def test_each_kind_of_file_gives_its_prose(name, tmp_path):
    assert [article.text for article in read(tmp_path / name, GOOD[name]())] == [TEXT]


def test_markdown_keeps_its_formulas(tmp_path):
    text = r"Let $a*b$ and $c*d_1 \{x\}$, if a<b and c>d."
    assert read(tmp_path / "a.md", text.encode())[0].text == text


def test_a_broken_record_says_that_the_rest_is_not_read(tmp_path):
    good, error = read(tmp_path / "a.jsonl", b'{"text": "a"}\n{"text": \n{"text": "b"}\n')
    assert good.text == "a"
    assert "Nothing after that was read" in str(error)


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
    assert tokenizer.decode([*tokenizer.encode(text), 1]) == "Cells divide slowly.\nWe  grow."


@pytest.mark.parametrize("message", BAD)
def test_an_unusable_file_is_named_with_the_cause(message, tmp_path):
    (error,) = read(tmp_path / message.split()[0], BAD[message]())
    assert isinstance(error, UserError)
    assert message in str(error)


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
    with pytest.raises(UserError, match="trained with AFT"):
        bigbird_jax.Summarizer(folder, "full")


@pytest.mark.slow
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
