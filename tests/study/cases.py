"""A small corpus on disk, and a study on it that takes seconds."""

import functools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

from bigbird_jax.text.tokenizer import Tokenizer

ROOT = Path(__file__).parents[2]
WORDS = ["cells", "grow", "under", "light", "we", "show", "that", "genes", "divide", "slowly"]


def records(count, name="paper"):
    rng = random.Random(name)

    def sentence():
        return " ".join(rng.choices(WORDS, k=6)).capitalize() + "."

    return [
        {
            "id": f"{name}{i}",
            "article": " ".join(sentence() for _ in range(12)),
            "abstract": f"{sentence()} {sentence()}",
        }
        for i in range(count)
    ]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_corpus(folder):
    folder.mkdir(exist_ok=True)
    for split, count in (("train", 6), ("validation", 2), ("test", 4)):
        (folder / f"{split}.jsonl").write_text(json_lines(records(count, split)))
    return folder


@functools.cache
def small_tokenizer():
    return Tokenizer.train([row["article"] for row in records(6)], 290)


def command(workdir, arms, *more, config="configs/smoke.py", report=False):
    """The grid on the corpus beside the work folder. A report takes seconds to draw."""
    flags = {
        "arms": arms,
        "data.source": workdir.parent / "corpus",
        "train.steps": 40,
        "train.schedule": "noam",
        "train.dropout": 0.1,
        "train.log_every": 1,
        "train.checkpoint_every": 10,
        "eval.num_examples": 3,
    }
    start = [sys.executable, "-m", "experiments.grid", "--config", config, "--workdir", workdir]
    start += ["--no-report"] * (not report)
    return [*start, *(f"--config.{k}={v}" for k, v in flags.items() if v), *more]


def run(*arguments, variables=None, **options):
    """It returns once the output's pipes close, and so only when no worker is left either."""
    variables = {**os.environ, "HF_HUB_OFFLINE": "1", **(variables or {})}
    line = command(*arguments, **options)
    return subprocess.run(line, cwd=ROOT, env=variables, capture_output=True, text=True)


def rows_of(workdir):
    return {row["arm"]: row for row in json.loads((workdir / "results.json").read_text())["runs"]}


def predictions_of(workdir, arm):
    lines = (workdir / arm / "seed_0/predictions.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def untimed(predictions):
    return [{k: v for k, v in p.items() if "seconds" not in k} for p in predictions]


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
