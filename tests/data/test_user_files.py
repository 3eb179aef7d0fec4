import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import numpy as np
import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xopen import xopen

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Document, Skipped
from bigbird_jax.data.formats.streams import CHUNK_BYTES, RECORD_LIMIT
from bigbird_jax.data.records import field_text
from bigbird_jax.data.sources import open_source
from bigbird_jax.runtime.errors import UserError
from tests.study.cases import json_lines

ROWS = [
    {"id": "a", "article": 'Caf\u00e9, "two";\tthree.\n\n\u201cFour\u201d.', "abstract": "One."},
    {"id": "7", "article": "Five " * 200_000 + "six.", "abstract": "Two."},
]
WANTED = [Document(*row.values()) for row in ROWS]
GOOD_RECORD = '{"article": "a", "abstract": "b"}'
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


def workbook(rows, *, title=()):
    book, file = openpyxl.Workbook(), io.BytesIO()
    sheet = book.create_sheet("papers")
    for cells in (title, list(rows[0]), *(list(row.values()) for row in rows)):
        sheet.append(cells)
    book.save(file)
    return file.getvalue()


def arrow(rows):
    file, columns = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(file, columns.schema) as writer:
        writer.write_table(columns, 2)
    return file.getvalue()


def feather(rows):
    file = io.BytesIO()
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def zstd(data):
    file = io.BytesIO()
    with xopen(file, "wb", format="zst", threads=0) as stream:
        stream.write(data)
    return file.getvalue()


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return file.getvalue()


def tarred(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, contents in files.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(data := contents.encode() if isinstance(contents, str) else contents)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def write_folder(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return folder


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
        patch.setattr("bigbird_jax.data.formats.streams.CHUNK_BYTES", 3)
        for text in (json_lines(rows), json.dumps(rows), table(rows), table(rows, delimiter=";")):
            assert read(path, text) == [Document(*row.values()) for row in rows]


def as_files(rows):
    """One corpus in each format that is a single file."""
    lines, names = json_lines(rows).encode(), list(rows[0])
    return {
        "a.jsonl.zst": zstd(lines),
        "a.jsonl.bz2": bz2.compress(lines),
        "a.csv.xz": lzma.compress(table(rows).encode(), preset=0),
        "a.xlsx": workbook(rows, title=["My papers"]),
        "a.parquet": parquet(rows),
        "a.arrow": arrow(rows),
        "a.feather": feather(rows),
        "a.csv.tar.gz": gzip.compress(tarred({"a.csv.tar.gz": table(rows)})),
        "a.zip": zipped({"papers.csv": table(rows), "README.txt": "Mine."}),
        "b.zip": zipped({"papers.xlsx": workbook(rows)}),
        "a.tar.zst": zstd(tarred({"corpus/papers.jsonl.gz": gzip.compress(lines)})),
        "index.json": json.dumps(dict(enumerate(rows))),
        "columns.json": json.dumps({k: dict(enumerate(x[k] for x in rows)) for k in names}),
        "split.json": json.dumps(
            {"columns": names, "index": [], "data": [list(x.values()) for x in rows]}
        ),
        "table.json": json.dumps({"schema": {"fields": [{"name": "id"}]}, "data": rows}),
    }


def as_folders(rows):
    """One corpus in each layout of a folder, as its test split."""
    texts = {"articles": "article", "summaries": "abstract"}
    return [
        {f"test/{row['id']}.json": json.dumps(row) for row in rows},
        {f"test/{k}/{row['id']}.txt": row[x] for row in rows for k, x in texts.items()},
        {f"{k}/test/{row['id']}.txt": row[x] for row in rows for k, x in texts.items()},
        {
            "dataset_dict.json": '{"splits": ["test"]}',
            "test/data-00000-of-00001.arrow": arrow(rows),
            "test/cache-1f.arrow": arrow(rows[:1]),
            "test/dataset_info.json": "{}",
            "test/state.json": "{}",
        },
    ]


@settings(max_examples=15)
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4))
def test_one_corpus_reads_back_the_same_from_every_format_and_layout(tmp_path_factory, pairs):
    rows = [
        {"id": id_, "article": article, "abstract": summary}
        for id_, (article, summary) in zip(("jones", "kim", "ng", "smith"), pairs, strict=False)
    ]
    wanted, folder = [Document(*row.values()) for row in rows], tmp_path_factory.mktemp("each")
    for name, contents in as_files(rows).items():
        assert read(folder / name, contents) == wanted, name
    for number, files in enumerate(as_folders(rows)):
        assert read(write_folder(folder / str(number), files)) == {"test": wanted}
        assert read(folder / "c.zip", zipped(files)) == {"test": wanted}
        assert read(folder / "c.tgz", gzip.compress(tarred(files))) == {"test": wanted}


def notes_of(path, contents, **settings):
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    source = open_source(DataConfig(str(path), **settings))
    return list(source.splits["all"]()), " ".join(source.notes)


def test_a_list_of_summaries_is_sentences_or_references_and_unset_gets_a_note(tmp_path):
    path, text = tmp_path / "a.jsonl", '{"article": "a", "summary": ["One.", "", "Two."]}'
    for setting in ("", "sentences"):
        (document,), notes = notes_of(path, text, summary_list=setting)
        assert (document.summary.split(), document.other_summaries) == (["One.", "Two."], ())
        assert ("data.summary_list" in notes) == (not setting)
    (document,), notes = notes_of(path, text, summary_list="references")
    assert (document.summary, document.other_summaries, notes) == ("One.", ("Two.",), "")
    assert notes_of(path, '{"article": ["a", "b"], "summary": ["One."]}')[1] == ""


@given(st.lists(st.text("ab ,'\"\\[]\u00e9").map(lambda x: f"x{x}x"), min_size=1, max_size=6))
def test_a_list_that_python_or_numpy_printed_gives_its_items(items):
    for printed in (str(items), str(np.array(items)), json.dumps(items)):
        assert field_text(printed, "").split("\n") == items


@pytest.mark.parametrize("marker", ["NaN", "N/A", "NULL", "#N/A", "None", "<NA>", "#REF!", "[]"])
def test_a_marker_of_no_value_is_no_text(tmp_path, marker):
    text = f"article,abstract\na,{marker}\n{marker},b\nNone ran.,NaN is a float.\n"
    *skipped, kept = read(tmp_path / "a.csv", text)
    assert [x.reason for x in skipped] == ["an empty article or summary"] * 2
    assert kept == Document("all-3", "None ran.", "NaN is a float.")


def test_lists_in_a_record_do_not_make_it_many_records(tmp_path):
    lists = '{"article": ["a", "b"], "abstract": ["c", "d"]}'
    assert read(tmp_path / "a.jsonl", lists) == [Document("all-1", "a\nb", "c\nd")]
    assert "columns of 2 records" in notes_of(tmp_path / "a.json", lists)[1]
    cited = [{"text": "Smith 2020.", "abstract": "Theirs."}]
    paper = json.dumps({"abstract": "Ours.", "body": "The paper.", "references": cited})
    with pytest.raises(UserError, match="article_field"):
        read(tmp_path / "b.json", paper)
    assert read(tmp_path / "b.json", article_field="body")[0].summary == "Ours."


def test_booksums_fields_are_known_and_do_not_displace_the_usual_ones(tmp_path):
    row = {"chapter": "a", "summary": '{"name": "Chapter 1"}', "summary_text": "b"}
    first, second = read(tmp_path / "a.jsonl", json_lines([row, row | {"text": "c"}]))
    assert (first[1:3], second[1:3]) == (("a", "b"), ("c", row["summary"]))


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("a.jsonl", "{oops}", "not JSON"),
        ("a.jsonl", '{"article": "cut off', "not JSON"),
        ("a.jsonl", GOOD_RECORD[:-1], "not JSON"),
        ("a.jsonl", '{"a":' * 100_000, "too deep"),
        ("a.jsonl", '{"article": "a"}', "no summary"),
        ("a.jsonl", "[1]", "must be an object"),
        ("a.csv", "d, e,f", "3 cells"),
        ("a.csv", "d", "1 cells"),
        ("a.csv", '"never closed,b', "not closed"),
    ],
    ids=range(9),
)
def test_one_malformed_row_is_skipped_with_its_place_and_cause(tmp_path, name, row, message):
    first, good = ("article,abstract", "a,b") if name == "a.csv" else ("", GOOD_RECORD)
    before, skipped, after = read(tmp_path / name, "\n".join([first, good, row, good]))
    assert (before, after) == (Document("all-1", "a", "b"), Document("all-3", "a", "b"))
    assert message in skipped.where
    assert "line 3" in skipped.where


def test_a_skipped_record_is_placed_rightly_among_records_of_several_lines(tmp_path):
    _, skipped = read(tmp_path / "a.csv", 'article,abstract\n"a\nb",c\nd, e,f\n')
    assert "line 4: the row has 3 cells" in skipped.where
    skipped, _ = read(tmp_path / "a.jsonl", f"{GOOD_RECORD[:-1]}\n{GOOD_RECORD}")
    assert all(x in skipped.where for x in ("line 2: not JSON", "starts on line 1"))


def test_each_bad_line_is_counted_and_hides_no_record_after_it(tmp_path):
    lines = [GOOD_RECORD, "oops", "{oops", *[f" {GOOD_RECORD}"] * 2]
    kinds = list(map(type, read(tmp_path / "a.jsonl", "\n".join(lines))))
    assert kinds == [Document, Skipped, Skipped, Document, Document]
    laid_out = json.dumps({"article": "a", "abstract": "b", "cited": [{"id": 1}]}, indent=1)
    text = "\n".join([laid_out.replace('"a"', "a"), laid_out])
    assert list(map(type, read(tmp_path / "a.json", text))) == [Skipped, Document]


def test_one_bad_row_of_a_json_table_or_one_bad_papers_file_is_skipped(tmp_path):
    text = '{"columns": ["text", "summary"], "data": [["a"], ["b", "c"]]}'
    assert list(map(type, read(tmp_path / "a.json", text))) == [Skipped, Document]
    files = {"jones.json": b'{"text": "\x81"}', "kim.json": GOOD_RECORD}
    assert list(map(type, read(write_folder(tmp_path / "papers", files)))) == [Skipped, Document]


def test_a_text_without_its_summary_is_counted(tmp_path):
    files = {"texts/1.txt": "a", "texts/2.md": "**b**", "abstracts/2.txt": "c"}
    paired, alone = read(write_folder(tmp_path, files))
    assert (paired, alone.where) == (Document("2", "b", "c"), f"{tmp_path}/texts/1.txt")


def test_a_papers_name_does_not_make_it_a_split(tmp_path):
    names = ["a-test-of-attention", *"bcdefg"]
    assert len(read(write_folder(tmp_path, {f"{x}.json": GOOD_RECORD for x in names}))) == 7


def test_a_cell_that_excel_cut_off_gets_a_warning(tmp_path):
    contents = workbook([{"article": "a" * 40_000, "abstract": "b"}])
    assert "32,767" in notes_of(tmp_path / "a.xlsx", contents)[1]


def edited_workbook(old, new):
    archive = zipfile.ZipFile(io.BytesIO(workbook([{"article": "a", "abstract": "b"}])))
    return zipped({name: archive.read(name).replace(old, new) for name in archive.namelist()})


def test_a_workbook_with_a_row_far_beyond_the_last_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("bigbird_jax.data.formats.xlsx.LAST_ROW", 100)
    with pytest.raises(UserError, match="beyond Excel's last"):
        read(tmp_path / "a.xlsx", edited_workbook(b'<row r="3"', b'<row r="9999999999"'))


def test_a_workbooks_entities_do_not_expand_without_bound(tmp_path):
    laughs = "".join(f'<!ENTITY a{i + 1} "{f"&a{i};" * 10}">' for i in range(12))
    start = f'<!DOCTYPE worksheet [<!ENTITY a0 "ha">{laughs}]><worksheet a="&a12;" '
    with pytest.raises(UserError, match="as an Excel workbook"):
        read(tmp_path / "a.xlsx", edited_workbook(b"<worksheet ", start.encode()))


def test_windows_1252_is_told_far_into_a_file_and_utf_8_across_two_pieces(tmp_path):
    for padding, encoding in ((200_000, "cp1252"), (CHUNK_BYTES - 18, "utf-8")):
        text = f"article,abstract\n{'a' * padding}\u00e9,b\n"
        (document,), notes = notes_of(tmp_path / "a.csv", text.encode(encoding))
        assert (document.article[-2:], "Windows-1252" in notes) == ("a\u00e9", encoding == "cp1252")


def test_windows_1252_is_told_after_any_length_of_ascii(tmp_path):
    text = "article,abstract\n" + f"{'a' * 10**6},b\n" * 17 + "\u00a35,b\n"
    assert read(tmp_path / "a.csv", text.encode("cp1252"))[-1].article == "\u00a35"


@pytest.mark.parametrize("gap", [1, 3 * CHUNK_BYTES])
def test_windows_1252_with_utf_8_after_it_is_refused(tmp_path, gap):
    start = f"article,abstract\ncaf\u00e9,{'b' * gap}\n".encode("cp1252")
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read(tmp_path / "a.csv", start + "na\u00efve,b\n".encode())


def test_what_is_unpacked_whole_is_refused_if_it_swells(tmp_path, monkeypatch):
    monkeypatch.setattr("bigbird_jax.data.formats.streams.UNPACKED_LIMIT", 10**5)
    filler = b"a" * 10**6
    for name, contents in {
        "a.tar.bz2": bz2.compress(tarred({"a.jsonl": filler})),
        "a.xlsx": zipped({"xl/sharedStrings.xml": filler}),
        "a.zip": zipped({"a.parquet": b"PAR1" + filler}),
        "a.arrow.zst": zstd(b"\xff" * 4 + filler),
    }.items():
        with pytest.raises(UserError, match="unpacks to a size larger than the limit"):
            read(tmp_path / name, contents)


def test_a_huge_record_is_refused_in_any_wrapping(tmp_path):
    rows = [{"article": "a" * (RECORD_LIMIT + 10**6), "abstract": "b"}]
    lines = json_lines(rows).encode()
    for name, contents in {
        "a.jsonl.zst": zstd(lines),
        "a.tar": tarred({"a.jsonl": lines}),
        "b.tar": tarred({"articles/a.txt": lines[14:], "summaries/a.txt": "b"}),
        "a.arrow": arrow(rows),
    }.items():
        with pytest.raises(UserError, match="larger than the limit"):
            read(tmp_path / name, contents)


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


GOOD = GOOD_RECORD + "\n"
BAD = {
    r"a.json, line 2: not JSON": f"[{GOOD}",
    r"a.json, line 1: not JSON \(too deep": '{"a":' * 100_000,
    r"a.json, line 1: a record must be an object": "[1]",
    r"a.jsonl, line 1: no article: none of 'body'": GOOD.replace("article", "body"),
    r"a.jsonl, line 1: article must be text": GOOD.replace('"a"', "3"),
    r"a.jsonl, line 2: not UTF-8": GOOD.replace('"a"', '"\u00e9"').encode() + b'"\xe9"',
    r"a.jsonl.gz .*Is it whole": gzip.compress(GOOD.encode())[:-12],
    r"a.csv, line 1: 'article' and 'text' could both": "article,text,abstract\n",
    r"a.csv, line 2: no summary: none of 'article', 'gist'": "Title\narticle,gist\na,b\n",
    r"a.csv, line 2: no article: none of 'body', 'gist'": "Title\nbody,gist\na,b\n",
    r"a.tsv, line 2: the 2 lines from here could be": 'article\tabstract\na\t"b\nc\t5"\n',
    r"a.xlsx as an Excel workbook": b"PK\x03\x04",
    r"a.xls is not JSON": b"\xd0\xcf\x11\xe0",
    r"a.tar as a tar archive": b"no tar",
    r"a.jsonl.xz .*Is it whole": lzma.compress(GOOD.encode())[:-30],
    r"a.jsonl, line 1: not JSON.* 100 of the first 100 ": "{oops}\n" * 500,
    r"a.jsonl, line 1: article has lists nested": GOOD.replace('"a"', "[" * 300 + "]" * 300),
    r"a.csv, line 2: .*NumPy cut short": "article,abstract\n['a' ... 'z'],b\n",
    r"a.parquet as Parquet": parquet()[:-9],
    r"a.zip as a zip archive": b"PK\x03\x04",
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
    for name in ("train/a.jsonl", "train/more/b.jsonl", "train/c.jsonl.7z", "eval/d.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(GOOD)
    (note,) = open_source(DataConfig(str(tmp_path))).notes
    assert note.endswith(": eval/d.jsonl, train/c.jsonl.7z, train/more/b.jsonl.")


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
