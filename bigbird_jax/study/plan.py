"""Everything that can be checked before any training, and the runs that a study asks for."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from bigbird_jax.attention import attend
from bigbird_jax.config import Architecture, RunConfig, StudyConfig, arm_config
from bigbird_jax.config.fields import flatten
from bigbird_jax.config.loading import run_config
from bigbird_jax.data.corpus import Corpus, digest, sample
from bigbird_jax.data.sources import load_corpus
from bigbird_jax.errors import UserError
from bigbird_jax.models.layers import Side
from bigbird_jax.models.pretrained import FILES, find_pretrained
from bigbird_jax.study.run_folder import RunFolder

# These change when a run reports and saves, and never what it computes.
HARMLESS = ("train.log_every", "train.checkpoint_every", "train.eval_every", "train.eval_examples")


@dataclasses.dataclass(frozen=True)
class Run:
    """One arm with one seed."""

    folder: RunFolder
    config: RunConfig
    inputs: dict[str, str]
    """Fingerprints of the documents and of the pretrained checkpoint."""

    def request(self) -> dict[str, Any]:
        """The contents of run.json."""
        identity = {"arm": self.folder.arm, "seed": self.folder.seed}
        return {**identity, "config": dataclasses.asdict(self.config), "inputs": self.inputs}

    def check_folder(self) -> None:
        """Refuses to mix this run with work that its folder holds from other settings."""
        stored = self.folder.read("run.json")
        if stored is None or not self.folder.has_work():
            return
        old = flatten(dataclasses.asdict(run_config(stored["config"]))) | stored["inputs"]
        new = flatten(dataclasses.asdict(self.config)) | self.inputs
        changes = [
            f"  {name}: was {old.get(name)!r}, is now {value!r}"
            for name, value in new.items()
            if old.get(name) != value and name not in HARMLESS
        ]
        if changes:
            advice = "Choose another --workdir, or delete that folder to start the run again."
            heading = f"{self.folder.path} holds a run with other settings:"
            raise UserError("\n".join([heading, *changes, advice]))


def plan(study: StudyConfig, workdir: Path) -> tuple[list[Run], list[str]]:
    """The runs, seed by seed, and notes for the user. Raises `UserError` if one could not work."""
    corpus_at, model_digest = functools.cache(load_corpus), functools.cache(_model_digest)
    runs, notes = [], []
    for arm in study.arms:
        config = arm_config(study, arm)
        corpus = corpus_at(config.data.source)
        notes += corpus.notes + _check_data(config, corpus)
        scored = sample(
            corpus.splits[config.eval.split], config.eval.num_examples, config.eval.seed
        )
        inputs = {"scored documents": digest(scored)}
        if config.system == "transformer":
            _check_attention(arm, config)
            inputs["training documents"] = digest(corpus.splits["train"])
            if config.model.init:
                inputs["pretrained files"] = model_digest(config.model.init)
                if config.model.architecture != Architecture():
                    notes.append(
                        f"Warning: model.architecture is not used: {config.model.init} has its own."
                    )
        runs += [Run(RunFolder(workdir, arm, seed), config, inputs) for seed in study.seeds]
    for run in runs:
        run.check_folder()
    runs.sort(key=lambda run: study.seeds.index(run.folder.seed))
    return runs, list(dict.fromkeys(notes))


def _check_data(config: RunConfig, corpus: Corpus) -> list[str]:
    needs = {config.eval.split: "eval.split names it"}
    if config.system == "transformer":
        needs["train"] = "the models learn from it"
        if config.train.eval_every and config.train.steps:
            needs.setdefault("validation", "train.eval_every is not 0")
    for split, reason in needs.items():
        if not corpus.splits.get(split):
            raise UserError(
                f"data.source: {config.data.source} has no {split} documents, and {reason}. "
                f"Add them as {split}.jsonl."
            )
    size = len(corpus.splits[config.eval.split])
    if size < config.eval.num_examples:
        return [
            f"Warning: the {config.eval.split} split has only {size} documents; all are scored."
        ]
    return []


def _check_attention(arm: str, config: RunConfig) -> None:
    """Traces the arm's attention, so that a fault in a user's function shows before training."""
    side = Side(config.attention, False, config.data.max_input_length, 0)
    x = jax.ShapeDtypeStruct((1, side.max_length, 2, 8), jnp.float32)
    pattern, selector, mixer = side.pattern, side.selector, side.attention.mixer
    try:
        jax.eval_shape(
            lambda x: attend(x, x, x, pattern=pattern, selector=selector, mixer=mixer), x
        )
    except UserError as error:
        raise UserError(f"Arm {arm}: {error}") from error
    except Exception as error:
        names = f"mixer {config.attention.mixer} and graph {config.attention.graph}"
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise UserError(f"Arm {arm}: attention with {names} fails. {reason}") from error


def _model_digest(name: str) -> str:
    folder, fingerprint = find_pretrained(name).folder, hashlib.sha256()
    for path in FILES:
        with (folder / path).open("rb") as file:
            fingerprint.update(hashlib.file_digest(file, "sha256").digest())
    return fingerprint.hexdigest()[:16]
