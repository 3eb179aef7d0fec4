"""The rivals as arms: trained, scored, reported and reopened."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest

from bigbird_jax import Summarizer, run_grid
from bigbird_jax.config import arm_config, build_config, find_config, load_config
from bigbird_jax.config.arms import overruled
from bigbird_jax.config.loading import run_config
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.report.build import write_report
from bigbird_jax.report.events import read_log
from bigbird_jax.report.ranking import terminal_text
from bigbird_jax.report.study import Study
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.study import processes, worker
from bigbird_jax.study.dry_run import dry_run
from bigbird_jax.study.run_folder import RunFolder
from bigbird_jax.systems.starts import find_start
from bigbird_jax.text.sentences import candidates, whole_sentences
from bigbird_jax.training.optimizer import learning_rate
from tests.models.peers import peer
from tests.rivals.cases import save_peer
from tests.study.cases import predictions_of, records, rows_of, write_corpus

pytestmark = pytest.mark.slow

WRITERS = ("transformer_2017@extract.method=tfidf", "td", "tdmca@dmca.experts=3")
EXTRACTORS = ("xlnet", "bertsum_dual", "bertsum_conv")
RULES = ("textrank", "sumbasic", "random_sentences")
ARTICLES = {row["id"]: row["article"] for row in records(4, "test")}
SIDE = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
FLAGS = {
    "arms": ",".join([*WRITERS, *EXTRACTORS, *RULES, "oracle_sentences"]),
    "train.steps": "30",
    "train.documents": "4",
    "train.schedule": "noam",
    "train.dropout": "0.1",
    "train.checkpoint_every": "0",
    "eval.num_examples": "3",
    "extract.sentences": "2",
    "overrides.td.dmca.layers": "F",
    "overrides.tdmca.dmca.layers": "LM",
    "overrides.tdmca.decode.beams": "2",
    "overrides.bertsum_conv.bertsum.freeze": "true",
    "overrides.bertsum_conv.eval.timing_papers": "1",
    "overrides.bertsum_conv.eval.timing_lengths": "2",
}


def in_this_process(module, order, locks=()):
    """A worker, without the seconds that a new process spends on imports."""
    folder = RunFolder(Path(order["folder"][0]), *order["folder"][1:])
    worker.execute(folder, run_config(order["config"]), Corpus(Path(order["corpus"])))
    return 0


def grid(workdir, **more):
    flags = FLAGS | {"data.source": str(workdir.parent / "corpus")} | more
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "run_module", in_this_process)
        return run_grid(load_config(find_config("rivals_smoke"), flags), workdir)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    workdir = write_corpus(tmp_path_factory.mktemp("rivals") / "corpus").with_name("work")
    return workdir, grid(workdir)


class TestTheStudy:
    def test_every_model_learns_and_only_writers_have_a_loss(self, study):
        rows = rows_of(study[0])
        assert {row["status"] for row in rows.values()} == {"finished"}
        assert [arm for arm, row in rows.items() if row["eval_loss"]] == list(WRITERS)
        assert all(rows[arm]["eval_loss"] < 0.75 * math.log(256) for arm in WRITERS)
        for arm in (*WRITERS, *EXTRACTORS):
            curve = read_log(RunFolder(study[0], arm, 0).events).curves["train/loss"]
            assert curve[30] < curve[10]
        assert 0 < rows["bertsum_conv"]["head_parameters"] < rows["bertsum_dual"]["head_parameters"]
        assert [x["input_tokens"] for x in rows["bertsum_conv"]["length_trial"]] == [64]

    @pytest.mark.parametrize("arm", [*WRITERS, *EXTRACTORS, *RULES])
    def test_a_runs_folder_summarizes_elsewhere_as_in_the_grid(self, study, tmp_path, arm):
        summarizer = Summarizer(shutil.copytree(study[0] / arm / "seed_0", tmp_path / "run"))
        for wanted in predictions_of(study[0], arm):
            text = summarizer.summarize(ARTICLES[wanted["id"]]).text
            scored = wanted["prediction"]
            assert text == (whole_sentences(scored) if wanted["hit_limit"] else scored)
            if arm not in WRITERS:
                assert len(text.splitlines()) == 2
                assert set(text.splitlines()) <= set(candidates(ARTICLES[wanted["id"]]))

    def test_the_oracle_is_marked_wherever_it_is_shown(self, study):
        workdir, _ = study
        marked = "oracle_sentences (upper bound)"
        assert marked in terminal_text(Study([workdir]))
        assert all(x["upper_bound"] for x in predictions_of(workdir, "oracle_sentences"))
        page = write_report(workdir).read_text()
        assert "oracle_sentences" not in page.replace(marked, "").replace(
            "oracle_sentences/seed_0 (upper bound)", ""
        )
        assert all(
            marked in (workdir / "report" / x).read_text().replace("\\", "")
            for x in ("table.md", "table.tex")
        )
        for name in ("results.csv", "report/papers.csv"):
            rows = list(csv.DictReader((workdir / name).read_text().splitlines()))
            assert {x["arm"] for x in rows if x["upper_bound"] == "True"} == {"oracle_sentences"}
        (sample,) = json.loads((workdir / "report/report.json").read_text())["samples"]
        means = sample["means"]["rouge2"]
        assert max(means, key=lambda arm: means[arm]["value"]) == marked
        assert "oracle" not in json.dumps(sample["answers"][0])
        with pytest.raises(UserError, match="is an upper bound"):
            Summarizer(workdir / "oracle_sentences/seed_0")

    @pytest.mark.thorough
    def test_a_frozen_run_resumes_to_the_same_weights_without_its_cache(self, study):
        workdir, only = study[0].with_name("resumed"), {"arms": "bertsum_conv"}
        grid(workdir, **only, **{"train.steps": "10"})
        assert len(list(workdir.glob("cache/vectors-*/*.npz"))) == 4 + 2
        shutil.rmtree(workdir / "cache")
        grid(workdir, **only)
        progress = "bertsum_conv/seed_0/checkpoints/30/progress/metadata"
        ours, theirs = (json.loads((x / progress).read_text()) for x in (workdir, study[0]))
        assert ours["checksum"] == theirs["checksum"]

    def test_one_systems_settings_leave_the_others_runs_alone(self, study):
        workdir = shutil.copytree(study[0], study[0].with_name("copy"))
        before = rows_of(workdir)
        with pytest.raises(UserError, match=r"xlnet/seed_0 holds(.|\n)*memory: was 32, is now 8"):
            grid(workdir, **{"xlnet.memory": "8"})
        grid(workdir, lead_sentences="1")
        assert [x["seconds_per_summary"] for x in rows_of(workdir).values()] == [
            x["seconds_per_summary"] for x in before.values()
        ]

    def test_a_dry_run_counts_what_is_trained(self, study):
        flags, rows = FLAGS | {"model.architecture.vocab_size": "260"}, rows_of(study[0])
        sizes = {
            arm: x for arm, _, x in dry_run(load_config(find_config("rivals_smoke"), flags), 1)
        }
        assert sizes["bertsum_conv"].parameters == rows["bertsum_conv"]["head_parameters"]
        assert [arm for arm, x in sizes.items() if x and x.step_bytes] == [*WRITERS, *EXTRACTORS]


def test_the_2017_transformer_has_the_papers_size_and_schedule():
    study = load_config(find_config("transformer"))
    config, size = arm_config(study, "transformer"), dry_run(study, 1)[0][2]
    attention, mlp, norm = 4 * 512 * 512, 2 * 512 * 2048 + 2048 + 512, 2 * 512
    assert size.parameters == 37_000 * 512 + 6 * (3 * attention + 2 * mlp + 5 * norm)
    for step in (1, 4000, 50_000):
        wanted = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert learning_rate(config.train, step - 1) == pytest.approx(wanted)


@pytest.mark.peers
def test_bigbird_against_xlnet_runs_on_stand_ins(tmp_path):
    transformers, folder = peer("transformers"), tmp_path / "corpus"
    sides = {f"{x}_{k}": n for x in ("encoder", "decoder") for k, n in SIDE.items()}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 0, "decoder_start_token_id": 0}
    bigbird = transformers.BigBirdPegasusConfig(vocab_size=290, d_model=8, **sides, **ids)
    xlnet = transformers.XLNetConfig(vocab_size=290, d_model=8, n_layer=1, n_head=2, d_inner=8)
    save_peer(transformers.BigBirdPegasusForConditionalGeneration(bigbird), tmp_path / "bigbird")
    save_peer(transformers.XLNetModel(xlnet), tmp_path / "xlnet")
    flags = {
        "data.source": str(write_corpus(folder)),
        "data.max_input_length": "64",
        "decode.max_length": "8",
        "eval.timing_papers": "0",
        "overrides.bigbird_hf.model.init": str(tmp_path / "bigbird"),
        "overrides.xlnet.model.init": str(tmp_path / "xlnet"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "run_module", in_this_process)
        results = run_grid(load_config(find_config("bigbird_vs_xlnet"), flags), tmp_path / "work")
    assert {(x["status"], x["split"], x["num_examples"]) for x in results["runs"]} == {
        ("finished", "validation", 2)
    }
    assert all(x["input_tokens"] > 64 for x in predictions_of(tmp_path / "work", "xlnet"))


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ("tdmca@dmca.layers=LXL", "Give a letter for each layer"),
        ("tdmca@dmca.experts=1", "is below dmca.experts_used"),
        ("td@model.init=google-t5/t5-small", "from scratch or from a run"),
        ("bertsum@attention.graph=bayes", "has its own attention"),
    ],
)
def test_settings_that_a_rival_cannot_follow_are_refused(arm, message):
    with pytest.raises(UserError, match=message):
        find_start(arm_config(build_config({"arms": (arm,)}), arm), arm, 0)


def test_flags_reach_the_2017_config_and_an_arm_that_overrules_one_is_named():
    study = load_config(find_config("transformer"), {"train.label_smoothing": "0"})
    assert arm_config(study, "transformer").train.label_smoothing == 0
    study = build_config({"train.dropout": 0.3, "dmca.layers": "LL"})
    found = {
        x: overruled(study, x) for x in ("transformer_2017", "td", "tdmca", "td@dmca.layers=L")
    }
    assert list(found.values()) == [["train.dropout"], ["dmca.layers"], [], []]


def test_a_sweep_gives_points_only_to_the_arms_that_it_can_change():
    sweep = {"extract.method": ("tfidf",), "data.max_input_length": (64,), "dmca.experts": (4,)}
    study = build_config({"arms": ("xlnet", "td", "textrank", "lead"), "sweep": sweep})
    assert study.arms == (
        *("xlnet@extract.method=tfidf", "td@extract.method=tfidf", "td@data.max_input_length=64"),
        *("td@dmca.experts=4", "textrank", "lead"),
    )


def test_a_users_own_arm_keeps_a_name_that_a_rival_has():
    config = arm_config(build_config({"overrides.td.attention.graph": "bayes"}), "td")
    assert (config.system, config.model.init) == ("transformer", "google-t5/t5-small")


def test_an_encoder_follows_model_init_unless_that_is_the_default():
    def init(**model):
        return arm_config(build_config({"model": model}), "bertsum_dual").model.init

    assert (init(), init(init="mine"), init(init="")) == (
        "distilbert/distilbert-base-uncased",
        "mine",
        "",
    )
