import csv
import gzip
import io
import json
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Document, Skipped
from bigbird_jax.data.sources import open_source
from bigbird_jax.data.text_file import RECORD_LIMIT
from bigbird_jax.errors import UserError
from tests.study.cases import json_lines

ROWS = [
    {"id": "a", "article": 'Caf\u00e9, "two";\tthree.\n\n\u201cFour\u201d.', "abstract": "One."},
    {"id": "7", "article": "Five " * 200_000 + "six.", "abstract": "Two."},
]
WANTED = [Document(*row.values()) for row in ROWS]
JSONL = json_lines(ROWS)


def table(rows=ROWS, header=("id", "article", "abstract"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(
        [header, *(r.values() for r in rows)]
    )
    return text.getvalue()


def parquet(rows=ROWS):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, compression="zstd")
    return file.getvalue()


def read(path, contents=None, **settings):
    if contents is not None:
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    source = open_source(DataConfig(str(path), **settings))
    splits = {name: list(reader()) for name, reader in source.splits.items()}
    return splits.get("all", splits)


SAVED = {
    "plain.jsonl": JSONL,
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "unzipped by a browser.jsonl.gz": JSONL,
    "marked.jsonl": JSONL.encode("utf-8-sig"),
    "joined.jsonl": b"".join(json_lines([row]).encode("utf-8-sig") for row in ROWS),
    "utf-16.jsonl": JSONL.encode("utf-16"),
    "utf-16 unmarked.jsonl": JSONL.encode("utf-16-be"),
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("cp1252"),
    "other names.jsonl": JSONL.replace("abstract", "Highlights").replace('"7"', "7").strip(),
    "no suffix": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({k: {i: row[k] for i, row in enumerate(ROWS)} for k in ROWS[0]}),
    "pandas.csv": table([row | {"abstract": [f"<S> {row['abstract']} </S>"]} for row in ROWS]),
    "wrapped header.csv": table([row | {"": ""} for row in ROWS], (*ROWS[0], "Notes\n(optional)")),
    "plain.csv": table(),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "marked.csv": table(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "windows.csv": table(delimiter=";").replace("\n", "\r\n").encode("cp1252"),
    "old mac.csv": table().replace("\n", "\r"),
    "excel.txt": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "titled.csv": "sep=;\nMy papers, 2024;;\n\n" + table(delimiter=";") + ";;\n\n",
    "header.csv": table(header=(" ID", "Article Text ", "SUMMARY")),
    "trailing.csv": table([{**row, "": ""} for row in ROWS], ("id", "article", "abstract", "")),
    "plain.tsv": table(delimiter="\t"),
    "plain.parquet": parquet(),
    "zipped.parquet.gz": gzip.compress(parquet()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == WANTED


TEXTS = st.text('ab \n\t,;"\\{}[]\u00e9\u2028\U0001f600').map(lambda text: f"x{text}x")


@settings(max_examples=40)
@given(
    st.lists(st.fixed_dictionaries(dict.fromkeys(("id", "article", "abstract"), TEXTS)), max_size=4)
)
def test_any_texts_survive_any_format_in_pieces_of_any_size(tmp_path_factory, rows):
    rows = [{name: row[name] for name in ("id", "article", "abstract")} for row in rows]
    path = tmp_path_factory.mktemp("any") / "papers"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bigbird_jax.data.text_file.PIECE", 3)
        patch.setattr("bigbird_jax.data.text_file.TextFile.read.__defaults__", (3,))
        for text in (json_lines(rows), json.dumps(rows), table(rows), table(rows, delimiter=";")):
            assert read(path, text) == [Document(*row.values()) for row in rows]


def test_unquoted_tsv_keeps_its_quotes(tmp_path):
    text = 'article\tabstract\n"Open and never closed\tOne\n"Yes" he said\tTwo\n'
    articles = [document.article for document in read(tmp_path / "a.tsv", text)]
    assert articles == ['"Open and never closed', '"Yes" he said']


def test_the_config_can_name_the_fields_and_the_encoding(tmp_path):
    text = "Key,Body,Gist,text\nk,\u0441\u043b\u043e\u0432\u043e,b,c\n".encode("cp1251")
    names = {"article_field": "body", "summary_field": "Gist", "id_field": "key"}
    with pytest.raises(UserError, match=r"line 2: not UTF-8.*data.encoding"):
        read(tmp_path / "a.csv", text, **names)
    with pytest.raises(UserError, match="both the article and the summary"):
        read(tmp_path / "a.csv", encoding="cp1251", article_field="gist", summary_field="gist")
    found = read(tmp_path / "a.csv", encoding="cp1251", **names)
    assert found == [Document("k", "\u0441\u043b\u043e\u0432\u043e", "b")]


GOOD = '{"article": "a", "abstract": "b"}\n'
BAD = {
    r"a.jsonl, line 3: not JSON": GOOD * 2 + "{oops}\n" + GOOD,
    r"a.jsonl, line 2: not JSON \(Unterminated": GOOD + '{"article": "cut off',
    r"a.jsonl, line 2: not JSON.*starts on line 1": GOOD.replace("}", "") + GOOD,
    r"a.json, line 2: not JSON": f"[{GOOD}",
    r"a.json, line 1: not JSON \(too deep": '{"a":' * 100_000,
    r"a.json, line 1: a record must be an object": "[1]",
    r"a.jsonl, line 1: no article: none of 'body'": GOOD.replace("article", "body"),
    r"a.jsonl, line 1: article must be text": GOOD.replace('"a"', "3"),
    r"a.jsonl, line 2: not UTF-8": GOOD.replace('"a"', '"\u00e9"').encode() + b'"\xe9"',
    r"a.jsonl.gz: .*Is it whole": gzip.compress(GOOD.encode())[:-12],
    r"a.csv, line 1: 'article' and 'text' could both": "article,text,abstract\n",
    r"a.csv, line 2: no summary: none of 'article', 'gist'": "Title\narticle,gist\na,b\n",
    r"a.csv, line 4: the row has 3 cells": 'article,abstract\n"a\nb",c\nd, e,f\n',
    r"a.csv, line 2: the row has 1 cells": "article,abstract\na\nb,c\n",
    r"a.csv, line 2: a quoted cell is not closed": 'article,abstract\n"a,b\nc,d\n',
    r"a.csv, line 2: no article: none of 'body', 'gist'": "Title\nbody,gist\na,b\n",
    r"a.tsv, line 2: the 2 lines from here could be": 'article\tabstract\na\t"b\nc\t5"\n',
    r"a.xlsx is not JSON": b"PK\x03\x04",
    r"a.parquet as Parquet": parquet()[:-9],
    r"a.zip is not a whole zip": b"PK\x03\x04",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / message.split()[0].rstrip(",:"), BAD[message])


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl.gz", '{"article": "', "a"),
        ("a.jsonl.gz", GOOD, "\n"),
        ("a.csv.gz", 'article,abstract\n"', "a" * 999 + "\n"),
        ("a.csv.gz", "", "a"),
        ("a.parquet.gz", "PAR1", "a"),
    ],
    ids=range(5),
)
def test_a_huge_record_is_refused_long_before_its_end(tmp_path, name, start, filler):
    # The file's end is damaged, so reading it all would give another error.
    megabyte = gzip.compress(filler.encode() * (10**6 // len(filler)))
    with pytest.raises(UserError, match="larger than the limit"):
        read(tmp_path / name, gzip.compress(start.encode()) + megabyte * 2000 + megabyte[:-9])


def test_the_limit_is_on_a_record_and_not_on_the_file(tmp_path):
    def row(length):
        return {"article": "a" * length, "abstract": "b"}

    assert len(read(tmp_path / "a.jsonl", json_lines([row(RECORD_LIMIT - 99)] * 3))) == 3
    with pytest.raises(UserError, match="row 1: a record is larger"):
        read(tmp_path / "a.parquet", parquet([row(RECORD_LIMIT + 1)]))


def test_empty_documents_and_repeated_headers_are_reported(tmp_path):
    found = read(tmp_path / "a.csv", "article,abstract\n ,b\narticle,abstract\na,b\n")
    assert found == [
        Skipped("an empty article or summary", f"{tmp_path}/a.csv, line 2"),
        Skipped("repeating the header", f"{tmp_path}/a.csv, line 3"),
        Document("all-3", "a", "b"),
    ]


def test_half_a_surrogate_pair_does_not_reach_the_tokenizer(tmp_path):
    found = read(tmp_path / "a.jsonl", rb'{"article": ["a\ud83d", "b"], "abstract": "y"}')
    assert found == [Document("all-1", "a\ufffd\nb", "y")]


def test_a_folder_may_mix_formats_and_hold_shards(tmp_path):
    (tmp_path / "data").mkdir()
    for i, row in enumerate(ROWS):
        (tmp_path / f"data/train-0000{i}-of-00002.parquet").write_bytes(parquet([row]))
    (tmp_path / "data/Dev.CSV").write_text(table())
    (tmp_path / "data/._test.jsonl").write_bytes(b"\0")
    assert read(tmp_path) == {"train": WANTED, "validation": WANTED}
    (tmp_path / "data/validation.jsonl").write_text(JSONL)
    with pytest.raises(UserError, match="could be the validation split"):
        read(tmp_path)


def test_every_file_that_is_not_read_is_named(tmp_path):
    for name in ("train/a.jsonl", "train/more/b.jsonl", "train/c.jsonl.bz2", "eval/d.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(GOOD)
    (note,) = open_source(DataConfig(str(tmp_path))).notes
    assert note.endswith(": eval/d.jsonl, train/c.jsonl.bz2, train/more/b.jsonl.")


def papers_archive(path):
    """The layout and fields of the original arXiv and PubMed archives."""
    paper = {
        "article_id": "PMC1",
        "article_text": ["we study\ncells .", "they grow ."],
        "abstract_text": ["<S> cells grow . </S>", "<S> slowly . </S>"],
        "labels": None,
        "section_names": ["introduction"],
        "sections": [["we study\ncells .", "they grow ."]],
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/pubmed-dataset/._train.txt", b"\0")
        archive.writestr("pubmed-dataset/vocab", "the 1")
        for name in ("train", "val", "test"):
            lines = json_lines([paper, paper | {"article_text": [""]}])
            archive.writestr(f"pubmed-dataset/{name}.txt", lines)
    return Document("PMC1", "we study\ncells .\nthey grow .", "cells grow .\nslowly .")


def test_the_original_archive_reads_the_same_packed_or_unpacked(tmp_path):
    wanted = papers_archive(tmp_path / "pubmed-dataset.zip")
    with zipfile.ZipFile(tmp_path / "pubmed-dataset.zip") as archive:
        archive.extractall(tmp_path / "out")
    for name in ("pubmed-dataset.zip", "out", "out/pubmed-dataset"):
        splits = read(tmp_path / name)
        assert list(splits) == ["train", "validation", "test"]
        for paper, empty in splits.values():
            assert (paper, empty.reason) == (wanted, "an empty article or summary")
