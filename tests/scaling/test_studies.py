"""Sweeps, dry runs, job arrays, and mistakes in asking for them."""

import dataclasses
import json

import pytest

from bigbird_jax.config import arm_config, build_config, find_config, load_config, plugins
from bigbird_jax.config.arms import SELECTOR_ARMS
from tests.scaling.cases import ended, start, two_places
from tests.study.cases import write_corpus
from tests.study.test_refusals import assert_refused, command  # noqa: F401

T5_SMALL = {"model_type": "t5", "vocab_size": 32128, "d_model": 512, "num_heads": 8, "d_kv": 64}
T5_SMALL |= {"d_ff": 2048, "num_layers": 6}


@pytest.fixture
def grid(command):  # noqa: F811
    return command


def test_a_sweep_varies_one_field_at_a_time_in_the_arms_that_read_it():
    sweep = {"attention": {"block_size": (16, 32), "acquisition": ("ei",)}}
    study = build_config({"arms": ("bayes", "bigbird", "full", "lead"), "sweep": sweep})
    assert study.arms == (
        *("bayes@attention.block_size=16", "bayes@attention.block_size=32"),
        "bayes@attention.acquisition=ei",
        *("bigbird@attention.block_size=16", "bigbird@attention.block_size=32"),
        *("full", "lead"),
    )
    configs = [arm_config(study, arm) for arm in study.arms]
    assert [config.attention.block_size for config in configs] == [16, 32, 64, 16, 32, 64, 64]
    assert {config.eval.split for config in configs} == {"validation"}
    assert build_config(json.loads(json.dumps(dataclasses.asdict(study)))) == study


def test_a_selector_is_an_arm_unless_the_name_is_a_users_own():
    study = build_config({"arms": SELECTOR_ARMS, "overrides.table.attention.mixer": "aft"})
    for arm in SELECTOR_ARMS:
        config = arm_config(study, arm)
        wanted = ("aft", "dense") if arm == "table" else ("softmax", arm)
        assert (config.attention.mixer, config.attention.graph) == wanted
        assert arm == "table" or callable(plugins.configured(config.attention, "graph"))
    study = build_config({"arms": ("none", "pooled"), "sweep.attention.num_extra": (1,)})
    assert study.arms == ("none", "pooled@attention.num_extra=1")


def test_a_sweep_is_scored_on_test_papers_only_when_asked():
    flags = {"arms": "full", "sweep.train.learning_rate": "1e-5,0.3"}
    study = load_config(find_config("aft_bayes"), flags)
    assert [arm_config(study, arm).train.learning_rate for arm in study.arms] == [1e-5, 0.3]
    assert study.eval.split == "validation"
    for name in ("eval.split", "sweep_split"):
        assert load_config(find_config("aft_bayes"), flags | {name: "test"}).eval.split == "test"


def test_no_two_rows_of_the_ablations_are_the_same_run():
    study = load_config(find_config("ablations"))
    assert len({arm_config(study, arm) for arm in study.arms}) == len(study.arms) == 17


def test_a_dry_run_counts_parameters_from_config_json_and_writes_nothing(grid, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(T5_SMALL))
    status, out, _ = grid(
        *("--dry-run", "--processes=2", "--config.model.init=.", "--config.arms=full,lead"),
        *("--config.parallel.devices=4", "--config.sweep.parallel.shard_state=False,True"),
        *("--config.train.accumulate=8", "--config.seeds=0,5"),
    )
    rows = [line.split() for line in out.splitlines()[1:7]]
    assert status == 0
    assert [row[1:3] for row in rows] == [[seed, str(i)] for i, seed in enumerate("000555")]
    # Hugging Face counts 60,506,624 parameters. Adam keeps two more numbers for each.
    assert rows[0][3:6] == ["60,506,624", "8", "0.73"]
    assert rows[1][3:6] == ["60,506,624", "8", "0.09"]
    assert rows[2][3:] == ["-"] * 5
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config.sweep.attention.blocksize=8", "Did you mean attention.block_size?"),
        ("--config.sweep.attention.block_size=8,0", "must be at least 1"),
        ("--config.sweep.attention.block_size=8,8", "twice"),
        ("--config.sweep.attention.num_window=3,4", "must be odd"),
        ("--config.sweep.attention.rounds=1 --config.arms=full", "would change none of the arms"),
        ("--config.sweep.data.prefix=a@b", "has an @"),
        ("--config.sweep=8", "names no field"),
        ("--task=7", "runs are 0 to 6"),
        ("--task=-1 --dry-run", "runs are 0 to 6"),
        ("--processes=0 --dry-run", "at least 1"),
        ("--processes=2", "need a --process-id"),
        ("--processes=2 --process-id=2", "no process 2 among 2"),
        ("--processes=2 --process-id=1 --coordinator=127.0.0.1", "HOST:PORT"),
        ("--coordinator=127.0.0.1:1", "needs --processes"),
    ],
)
def test_a_mistake_is_refused(grid, arguments, message):
    assert_refused(grid(*arguments.split()), message)


@pytest.mark.slow
@pytest.mark.thorough
def test_the_tasks_of_an_array_each_make_one_run_of_a_shared_folder(tmp_path):
    write_corpus(tmp_path / "corpus")
    sweep = "--config.sweep.lead_sentences=1,2,3"
    statuses, outputs = ended(
        *(start(tmp_path / "w", "lead", sweep, f"--task={i}", report=True) for i in (0, 2))
    )
    assert statuses == [0, 0], outputs
    runs = json.loads((tmp_path / "w/results.json").read_text())["runs"]
    assert [(run["arm"], run["status"], run["split"]) for run in runs] == [
        ("lead@lead_sentences=1", "finished", "validation"),
        ("lead@lead_sentences=2", "pending", None),
        ("lead@lead_sentences=3", "finished", "validation"),
    ]
    record = json.loads((tmp_path / "w/report/report.json").read_text())
    assert "Left out as pending, 1 of 3 runs: lead@lead_sentences=2/seed_0." in record["caveats"]


@pytest.mark.slow
def test_processes_with_different_settings_are_all_told_so(tmp_path):
    write_corpus(tmp_path / "corpus")
    statuses, outputs = ended(
        *(
            start(tmp_path / "work", "lead", *place, f"--config.lead_sentences={count}")
            for count, place in enumerate(two_places(), 1)
        )
    )
    assert statuses == [2, 2], outputs
    assert all("differs from process 0 in lead_sentences" in output for output in outputs)
