"""Everything that can be checked or prepared before any training, and the runs of a study."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp

from bigbird_jax.attention import attend
from bigbird_jax.config import Architecture, RunConfig, StudyConfig, arm_config
from bigbird_jax.config.arms import overruled, shared_config
from bigbird_jax.config.systems import has_model, ranking_of
from bigbird_jax.data.corpus import Corpus, digest, load_corpus
from bigbird_jax.data.first_stage import staged_corpus
from bigbird_jax.data.tokens import training_examples
from bigbird_jax.metrics import rouge
from bigbird_jax.models.layers import Side
from bigbird_jax.models.pretrained import Pretrained
from bigbird_jax.runtime import files
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.study import reuse
from bigbird_jax.study.run_folder import RunFolder
from bigbird_jax.systems.rivals import card_for, find_checkpoint
from bigbird_jax.text.spelling import MARK, MUCH_UNSPELLED

T = TypeVar("T")


def plan(
    study: StudyConfig, workdir: Path, on_code_change: reuse.OnCodeChange | None
) -> tuple[list[reuse.Run], list[str]]:
    """The runs, seed by seed, and notes for the user. Raises `UserError` if one could not work.

    The quick checks come first. At the end, the cache holds the tokens of every run. With no
    `on_code_change`, the runs' folders are left to another process, and are not looked at.
    """
    configs = {arm: arm_config(study, arm) for arm in study.arms}
    models = {arm: config for arm, config in configs.items() if has_model(config)}
    for arm, config in models.items():
        check_attention(arm, config)
    find = functools.cache(find_checkpoint)
    pretrained = {arm: find(config.system, config.model.init) for arm, config in models.items()}
    corpus_of, model_digest = functools.cache(load_corpus), functools.cache(_model_digest)

    runs, notes = [], []
    for arm, config in configs.items():
        cache_folder = Path(config.data.cache_dir or workdir / "cache").expanduser().resolve()
        corpus = corpus_of(config.data, cache_folder)
        notes += corpus.notes + _check_data(config, corpus)
        if names := overruled(study, arm):
            notes += [
                f"Warning: the arm {arm} sets its own {', '.join(names)}. To change that, use "
                f"--config.overrides.{arm.split('@')[0]}.{names[0]}=VALUE."
            ]
        scored = functools.partial(corpus.scored, config.eval)
        by_rouge = config.system == "bertsum" or ranking_of(config) == "oracle"
        if unreadable := sum(not rouge.can_read(document.summary) for document in scored()):
            notes += [
                f"Warning: ROUGE sees only a-z and 0-9, and cannot read {unreadable} references."
                + " The oracle and BertSum's labels count words as it does." * by_rouge
            ]
        if seen := corpus.count_in_training(scored()):
            notes += [
                f"Warning: {seen} of the scored {config.eval.split} papers are also in the "
                "training set, which flatters any trained model."
            ]
        inputs = {"scored documents": digest(scored()), "training documents": corpus.train_digest}
        if ranking_of(config) == "tfidf":
            inputs["titles"] = corpus.titles_digest
            if not corpus.titles_digest:
                notes += [
                    "The data has no titles, so tf-idf ranks by each article's commonest words."
                ]
        if checkpoint := pretrained.get(arm):
            inputs["pretrained files"] = model_digest(checkpoint)
            if checkpoint.storage.revision:
                inputs["model revision"] = checkpoint.storage.revision
            if config.model.architecture != Architecture():
                notes += [
                    f"Warning: model.architecture is unused: {config.model.init} has its own."
                ]
        folders = [RunFolder(workdir, arm, seed) for seed in study.seeds]
        shared = shared_config(study)
        runs += [reuse.Run(f, config, shared, inputs, corpus.path, seen) for f in folders]
    if on_code_change is not None:
        reuse.check(runs, on_code_change)
        if on_code_change == "reuse":
            notes += [note for run in runs for note in reuse.reread_notes(run)]

    for run in {run.config: run for run in runs if run.folder.arm in models}.values():
        corpus = staged_corpus(Corpus(run.corpus), run.config, run.folder.seed)
        card = card_for(run.config, corpus, pretrained[run.folder.arm])
        articles = (x.article for x in Corpus(run.corpus).scored(run.config.eval))
        if garbled := sum(card.tokenizer.unspelled_share(x) >= MUCH_UNSPELLED for x in articles):
            notes += [
                f"Warning: the tokenizer of {run.config.model.init} cannot spell much of "
                f"{garbled} of the scored articles, and reads {MARK} in its place."
            ]
        # BertSum tokenizes sentence by sentence, as it goes.
        system = run.config.system
        if system == "transformer" or (run.config.train.steps and system != "bertsum"):
            training_examples(corpus, card.tokenizer, card.prefix)
    runs.sort(key=lambda run: study.seeds.index(run.folder.seed))
    return runs, list(dict.fromkeys(notes))


def chosen(runs: Sequence[T], task: int | None) -> list[T]:
    """The one run that a task of a job array takes, or else all."""
    if task is not None and not 0 <= task < len(runs):
        raise UserError(
            f"There is no task {task}: the study's runs are 0 to {len(runs) - 1}. "
            "--dry-run lists them."
        )
    return list(runs) if task is None else [runs[task]]


def _check_data(config: RunConfig, corpus: Corpus) -> list[str]:
    needs = {config.eval.split: "eval.split names it"}
    if has_model(config):
        needs["train"] = "the models learn from it"
        if config.train.eval_every and config.train.steps:
            needs.setdefault("validation", "train.eval_every is not 0")
    for split, reason in needs.items():
        if not corpus.splits[split]:
            raise UserError(
                f"{config.data.source} has no {split} documents, and {reason}. Add a {split} file, "
                f"or for a lone file change data.held_out_share. {' '.join(corpus.notes)}"
            )
    size = len(corpus.splits[config.eval.split])
    if size < config.eval.num_examples:
        return [
            f"Warning: the {config.eval.split} split has only {size} documents; all are scored."
        ]
    return []


def check_attention(arm: str, config: RunConfig) -> None:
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


def _model_digest(pretrained: Pretrained) -> str:
    return " ".join(map(files.digest, pretrained.storage.used))
