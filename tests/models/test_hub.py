"""Fetching from the Hugging Face hub, against a small stand-in for it on the loopback."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants

from bigbird_jax.config import arm_config, build_config
from bigbird_jax.models.pretrained import find_pretrained
from bigbird_jax.models.pretrained.storage import Storage
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.study import grid, processes
from bigbird_jax.study.plan import plan
from bigbird_jax.study.results import write_results
from tests.study.cases import write_corpus

FIRST, SAME_FILES, OTHER_FILES = "a" * 40, "b" * 40, "c" * 40
REFUSALS = {"gated": (401, "GatedRepo"), "private": (401, "RepoNotFound")}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        _, _, name, _, revision, file = self.path.split("/")
        commit = self.server.branches.get(revision.replace("%2F", "/"), revision)
        content = self.server.commits.get(commit, {}).get(file, b"")
        status, code = (200, "") if content else (404, "EntryNotFound")
        if commit not in self.server.commits:
            code = "RevisionNotFound"
        status, code = REFUSALS.get(name, (status, code))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """The branches of the model some/model, which a test may move."""
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    edited = files | {"generation_config.json": b'{"num_beams": 5}'}
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = {FIRST: files, SAME_FILES: files, OTHER_FILES: edited}
        server.branches = {"main": FIRST, "refs/pr/1": OTHER_FILES}
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.branches
        server.shutdown()


def test_every_file_comes_from_one_commit_though_the_branch_moves(hub):
    storage = Storage("some/model")
    storage.need("config.json")
    hub["main"] = OTHER_FILES
    assert storage.find("generation_config.json") is None
    assert storage.need("tokenizer.json").parent.name == storage.revision == FIRST


@pytest.mark.parametrize("ending", ["", "@refs/pr/1", f"@{OTHER_FILES}", f":{OTHER_FILES}"])
def test_a_named_revision_is_fetched_and_then_opens_offline(hub, monkeypatch, ending):
    wanted = (OTHER_FILES, 5) if ending else (FIRST, None)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        found = find_pretrained(f"some/model{ending}")
        assert (found.storage.revision, found.settings.get("num_beams")) == wanted
        assert not found.storage.unreachable


def test_an_arm_names_its_revision_after_a_colon():
    arm = "bayes@model.init=some/model:v2@train.steps=3"
    assert arm_config(build_config({"arms": [arm]}), arm).model.init == "some/model:v2"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("some/gated", "is gated.*hf auth login"),
        ("some/private", "Check the name.*hf auth login"),
        ("some/model@v9", "no revision v9"),
        ("some/model@", "lacks its revision"),
    ],
)
def test_a_refusal_comes_with_advice(hub, name, advice):
    with pytest.raises(UserError, match=advice):
        find_pretrained(name)


def test_a_run_records_its_revision_and_only_other_files_outdate_it(hub, tmp_path, monkeypatch):
    source, workdir = str(write_corpus(tmp_path / "corpus")), tmp_path / "work"
    study = build_config({"arms": ["full"], "model.init": "some/model", "data.source": source})
    grid.prepare_grid(study, workdir, "refuse")
    (run,), _ = plan(study, workdir, "refuse")
    orders = []
    monkeypatch.setattr(processes, "run_module", lambda _, order: orders.append(order))
    grid.work(run, None)
    assert orders[0]["config"]["model"]["init"] == f"some/model@{FIRST}"

    run.folder.write("result.json", {"status": "finished"})
    assert write_results(workdir, study, {}, [run.folder])["runs"][0]["model_revision"] == FIRST
    assert FIRST in json.dumps(run.folder.read("run.json"))
    hub["main"] = OTHER_FILES
    with pytest.raises(UserError, match=f"revision: was '{FIRST}'"):
        grid.prepare_grid(study, workdir, "refuse")
    hub["main"] = SAME_FILES
    grid.prepare_grid(study, workdir, "refuse")
    assert run.folder.is_finished()
