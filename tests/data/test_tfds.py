"""TFDS, with fixtures in its real formats, and downloads from a server on this machine."""

import functools
import hashlib
import http.server
import json
import struct
import sys
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader
from tensorboard.summary.writer.record_writer import RecordWriter

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Document
from bigbird_jax.data.sources import open_source
from bigbird_jax.runtime.errors import UserError
from tests.data.test_user_files import papers_archive
from tests.study.cases import json_lines, records

WANTED = sorted(Document(*row.values()) for row in records(5))


class TinyPapers(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.2.0")
    url = ""

    def _info(self):
        features = {"id": np.str_, "body": tfds.features.Text(), "gist": tfds.features.Text()}
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("body", "gist"),
        )

    def _split_generators(self, dl_manager):
        path = dl_manager.download(self.url)
        return {split: self._generate_examples(path) for split in ("train", "val", "test")}

    def _generate_examples(self, path):
        for row in map(json.loads, path.read_text().splitlines()):
            yield row["id"], {"id": row["id"], "body": row["article"], "gist": row["abstract"]}


@pytest.fixture(autouse=True)
def _no_tensorflow():
    yield
    assert "tensorflow" not in sys.modules


@pytest.fixture
def server(tmp_path, monkeypatch):
    (folder := tmp_path / "served").mkdir()
    (folder / "papers.jsonl").write_text(json_lines(records(5)))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as serving:
        threading.Thread(target=serving.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{serving.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(TinyPapers, "url", f"{address}/papers.jsonl")
        yield address, folder
        serving.shutdown()


def read(name, tmp_path, **settings):
    source = open_source(DataConfig(name, tfds_dir=str(tmp_path / "tfds"), **settings))
    return {split: sorted(reader()) for split, reader in source.splits.items()}


@pytest.fixture
def tf_records(tmp_path, server):
    """The prepared data, rewritten as TFRecord by TensorBoard's writer of that format."""
    read("tfds:tiny_papers", tmp_path)
    folder = tmp_path / "tfds/tiny_papers/1.2.0"
    for path in list(folder.glob("*.array_record-*")):
        with path.with_name(path.name.replace("array_record", "tfrecord")).open("wb") as file:
            for record in ArrayRecordReader(str(path)).read_all():
                RecordWriter(file).write(record)
        path.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    return folder


def test_missing_data_is_downloaded_and_prepared_once(tmp_path, server, capsys):
    wanted = dict.fromkeys(("train", "validation", "test"), WANTED)
    assert read("tfds:tiny_papers", tmp_path) == wanted
    assert "Downloading tiny_papers" in capsys.readouterr().err
    assert read("tfds:tiny_papers:1.2.0", tmp_path) == wanted
    assert "Downloading" not in capsys.readouterr().err


def test_tf_records_are_read_by_name_or_by_folder(tmp_path, tf_records):
    assert read("tfds:tiny_papers", tmp_path)["train"] == WANTED
    swapped = read(str(tf_records), tmp_path, article_field="gist", summary_field="body")
    assert swapped["test"][0].article == WANTED[0].summary


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-20], "record 5 is damaged"),
        (lambda data: data.replace(b"cells", b"bells", 1), "checksum is wrong"),
        (lambda data: data[: struct.unpack("<Q", data[:8])[0] + 16], "should hold 5"),
    ],
)
def test_a_damaged_shard_is_refused(tmp_path, tf_records, damage, message):
    shard = next(tf_records.glob("*train.tfrecord*"))
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(UserError, match=message):
        read("tfds:tiny_papers", tmp_path)


def test_a_builder_that_needs_tensorflow_says_so(tmp_path, server, monkeypatch):
    def needs_it(self, dl_manager):
        raise ModuleNotFoundError(name="tensorflow")

    monkeypatch.setattr(TinyPapers, "_split_generators", needs_it)
    with pytest.raises(UserError, match="needs TensorFlow to prepare"):
        read("tfds:tiny_papers", tmp_path)


def test_unknown_names_get_the_nearest(tmp_path):
    with pytest.raises(UserError, match="Did you mean pubmed"):
        read("tfds:scientific_papers/pubmd", tmp_path)
    with pytest.raises(UserError, match="Did you mean cnn_dailymail"):
        read("tfds:cnn_dailymial", tmp_path)


@pytest.mark.parametrize("served", ["the archive", "a quota page", "nothing"])
def test_scientific_papers_downloads_one_archive_or_says_how_to(
    tmp_path, server, served, monkeypatch, capsys
):
    path = server[1] / "pubmed-dataset.zip"
    wanted, data = papers_archive(path), path.read_bytes()
    info = tfds.download.checksums.UrlInfo(
        tfds.core.utils.Size(len(data)), hashlib.sha256(data).hexdigest(), path.name
    )
    builder = tfds.builder_cls("scientific_papers")
    monkeypatch.setattr(builder, "url_infos", {f"{server[0]}/{path.name}": info})
    if served == "the archive":
        source = open_source(DataConfig("tfds:scientific_papers/pubmed", tfds_dir=str(tmp_path)))
        assert next(source.splits["validation"]()) == wanted
    else:
        path.unlink() if served == "nothing" else path.write_text("<html>Too many users</html>")
        with pytest.raises(UserError, match=r"failed: (?!ModuleNotFound).*unpacked folder"):
            read("tfds:scientific_papers/pubmed", tmp_path)
    assert f"Downloading pubmed-dataset.zip, {info.size}" in capsys.readouterr().err
