"""Whichever file of a work folder is damaged, the same command gives the same results."""

import random
import shutil
from pathlib import Path

import pytest

from bigbird_jax.systems.transformer import EncoderDecoder
from tests.study.cases import contents_of, predictions_of, rows_of, untimed

WORK = Path("work")
FLAGS = "--config.arms=bigbird,lead", "--config.eval.metrics=repetition"
HARMS = ("truncate", "empty", "remove", "overwrite")
# To save time, files whose mending is independent are damaged together.
ROUNDS = (
    "results.* tensorboard/lead/*/* lead/*/run.json bigbird/*/model.json",
    "cache/*.sqlite lead/*/run.copy.json lead/*/result.json bigbird/*/tokenizer.json",
    "lead/*/hardware.json lead/*/predictions.jsonl bigbird/*/run.json",
)


def damage(path, harm, rng):
    content = path.read_bytes()
    cut = rng.randrange(1, max(len(content) - 2, 2))
    if harm == "remove":
        path.unlink()
    else:
        holed = content[:cut] + b"\0" + content[cut + 1 :]
        path.write_bytes({"truncate": content[:cut], "empty": b"", "overwrite": holed}[harm])


def outcome():
    rows = [(x["status"], x["rouge1"], x["repetition"]) for x in rows_of(WORK).values()]
    return rows, [untimed(predictions_of(WORK, arm)) for arm in ("bigbird", "lead")]


@pytest.fixture
def wanted(grid, monkeypatch):
    """The outcome before any damage, with `lead` made by today's code."""
    # Tracing the model takes a second each time, and has tests of its own.
    monkeypatch.setattr(EncoderDecoder, "check", lambda *_: None)
    for arm in ("lead", "aft_bayes"):
        shutil.rmtree(WORK / arm)
    grid("--reuse", *FLAGS)
    return outcome()


@pytest.mark.parametrize("harm", HARMS)
def test_each_kind_of_file_is_rebuilt_and_no_weights_are_touched(grid, wanted, harm):
    rng, model = random.Random(harm), WORK / "bigbird/seed_0"
    weights, card = contents_of(model / "checkpoints"), (model / "tokenizer.json").read_bytes()
    for patterns in ROUNDS:
        paths = [path for pattern in patterns.split() for path in sorted(WORK.glob(pattern))]
        assert all(any(WORK.glob(pattern)) for pattern in patterns.split())
        for path in paths:
            damage(path, harm, rng)
        grid(*FLAGS)
        assert (outcome(), "bigbird" in grid.made) == (wanted, False), patterns
        assert all(path.exists() for path in paths if path.suffix in (".sqlite", ".jsonl"))
    assert contents_of(model / "checkpoints") == weights
    assert (model / "tokenizer.json").read_bytes() == card


@pytest.mark.slow
def test_a_model_whose_summaries_and_last_checkpoint_are_damaged_makes_them_again(grid, wanted):
    rng, model = random.Random(0), WORK / "bigbird/seed_0"
    for path in [model / "predictions.jsonl", *sorted(model.glob("checkpoints/30/state/*/d/*"))]:
        damage(path, "truncate", rng)
    errors = grid(*FLAGS)
    assert "predictions.jsonl is damaged" in errors
    assert "goes back to step 20" in errors
    summaries = [[x["prediction"] for x in each[1][0]] for each in (outcome(), wanted)]
    assert summaries[0] == summaries[1]


@pytest.mark.parametrize("arms", ["bigbird", "lead"])
def test_a_lost_run_json_with_no_copy_gets_advice_that_works(grid, arms):
    before = rows_of(WORK)["bigbird"]
    (WORK / "bigbird/seed_0/run.json").write_text("{")
    errors = grid(f"--config.arms={arms}", *["--reuse"] * (arms == "lead"), status=2)
    assert "bigbird/seed_0/run.json is damaged" in errors
    assert "--reuse" in errors
    grid("--config.arms=bigbird,lead", "--reuse")
    assert (rows_of(WORK)["bigbird"]["eval_loss"], grid.made) == (before["eval_loss"], [])
