"""Made-up work folders, whose true scores and times are known."""

import contextlib
import dataclasses
import functools
import json

import numpy as np

from bigbird_jax.config import RunConfig, StudyConfig, arm_config, fields
from bigbird_jax.config.systems import traits
from bigbird_jax.metrics import rouge
from bigbird_jax.report.study import Study
from bigbird_jax.runtime.monitor import Monitor
from bigbird_jax.study.run_folder import RunFolder

SIX = ("full", "bigbird", "bayes", "aft", "aft_sparse", "aft_bayes")
MACHINE = {"backend": "cpu", "device": "cpu", "device_count": 1, "cpu": "Some CPU", "cores": 2}
GPU = MACHINE | {"backend": "gpu", "device": "Some GPU"}
WORDS = ("the", "cells", "of", "a", "mouse", "bind", "protein", "and", "we", "show", "in", "vivo")

_traits = functools.cache(traits)


def add_run(
    workdir,
    arm,
    seed=0,
    *,
    papers=12,
    rouge1=35.0,
    loss=3.0,
    seconds=2.0,
    exponent=1.0,
    like=None,
    settings=(),
    result=(),
    inputs=(),
    edit=lambda paper: paper,
    words=12,
    request=(),
):
    """A finished run. `like` names the built-in arm whose config an arm of another name has."""
    folder = RunFolder(workdir, arm, seed)
    folder.path.mkdir(parents=True)
    config = fields.changed(arm_config(StudyConfig(), like or arm), dict(settings))
    is_model = _traits(config).has_model
    noise = np.random.default_rng([seed * is_model, *arm.encode()])
    lines = []
    for number in range(papers):
        shared = np.random.default_rng(number)
        ease, length = shared.normal(), int(shared.lognormal(8.6, 0.4))
        score, time = rouge1 + 4 * ease + 2 * noise.normal(), seconds * noise.lognormal(0, 0.06)
        line = {
            "id": f"paper-{number}",
            "reference": " ".join(shared.choice(WORDS, words)) + ".",
            "prediction": " ".join(noise.choice(WORDS, words)) + ".",
            "seconds": time,
            "article_words": length,
            **{f"new_{n}grams": n * noise.uniform(0, 0.2) * is_model for n in (1, 2, 3)},
            "loss": loss - 0.3 * ease + 0.02 * noise.normal() if is_model else None,
            "loss_tokens": 100 + number if is_model else None,
            **{k: score * x for k, x in zip(rouge.KINDS, (1, 0.25, 0.5, 0.9), strict=True)},
        }
        if is_model:
            line["article_tokens"] = tokens = length * 3 // 2
            line["input_tokens"] = min(tokens, config.data.max_input_length)
            line |= {"output_tokens": 150, "encode_seconds": time / 4}
        lines.append(edit(line))
    (folder.path / "predictions.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    fingerprints = {
        "scored documents": f"{papers} papers",
        "training documents": "all",
        **dict(inputs),
    }
    shared = fields.changed(
        RunConfig(), {k: x for k, x in dict(settings).items() if "report." in k}
    )
    record = {"arm": arm, "seed": seed, "reused_code": False, "code": {"a.py": "1"}}
    record |= {"config": dataclasses.asdict(config), "shared": dataclasses.asdict(shared)}
    record |= {"inputs": fingerprints, "traits": _traits(config)._asdict()}
    folder.write("run.json", record | dict(request))
    trial = [
        {
            "id": f"paper-{number}",
            "input_tokens": n,
            "output_tokens": 32,
            "encode_seconds": seconds / 4 * (n / 2048) ** exponent * noise.lognormal(0, 0.02),
            "decode_seconds": seconds / 8 * (1 + n / 2048) * noise.lognormal(0, 0.02),
        }
        for number in range(3 * is_model)
        for n in (256, 512, 1024, 2048)
    ]
    row = {
        **{"arm": arm, "seed": seed, "status": "finished", "split": config.eval.split},
        "num_examples": papers,
        "attention_path": "portable" if is_model else None,
        "train_seconds": 400 * seconds if is_model else None,
        "peak_memory_bytes": int(1e9 * (0.4 + seconds)),
        "length_trial": trial,
        "environment": MACHINE,
    }
    folder.write("result.json", row | dict(result))
    return folder


def add_log(folder, steps=20):
    """Curves that fall, and a block graph of three layers."""
    noise = np.random.default_rng([folder.seed, *folder.arm.encode()])
    with contextlib.closing(Monitor(folder.label, folder.events)) as monitor:
        monitor.rewind(0)
        for step in range(1, steps + 1):
            loss = 3 + 0.3 * ("aft" in folder.arm) + 2 / step**0.7
            monitor.scalars(step, {"train/loss": loss + 0.2 * noise.normal()})
            if step % (steps // 4) == 0:
                monitor.scalars(step, {"validation/loss": loss + 0.01 * noise.normal()})
        monitor.image(steps, "block_graph", noise.integers(0, 255, (8, 24, 3), np.uint8))


def only_sample(*workdirs, baseline=""):
    """The analysis of runs that were all scored on the same papers, with nothing drawn."""
    (sample,) = Study(workdirs, baseline).samples
    return sample
