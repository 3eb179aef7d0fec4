"""Summarizing one's own texts, with a finished run or a pretrained model under any attention."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bigbird_jax.config import ARMS, RunConfig, fields
from bigbird_jax.config.arms import ATTENTION_ARMS, check_together
from bigbird_jax.config.loading import run_config
from bigbird_jax.config.systems import (
    has_model,
    hit_limit,
    is_upper_bound,
    ranking_of,
    reads,
    reads_whole_article,
)
from bigbird_jax.data.documents import Document
from bigbird_jax.data.first_stage import staged
from bigbird_jax.models.conversion import convert, stretch_positions
from bigbird_jax.models.pretrained import find_pretrained, generation
from bigbird_jax.models.pretrained.encoders import find_encoder, is_xlnet
from bigbird_jax.models.spec import Params, Spec
from bigbird_jax.runtime.errors import UserError, suggest
from bigbird_jax.runtime.records import read_record
from bigbird_jax.runtime.timing import Clock
from bigbird_jax.systems.base import Summary
from bigbird_jax.systems.lead import extract
from bigbird_jax.systems.predictor import ModelCard, Predictor
from bigbird_jax.systems.rival import Rival
from bigbird_jax.systems.rivals import RIVALS
from bigbird_jax.text.sentences import whole_sentences
from bigbird_jax.text.spelling import MARK, MUCH_UNSPELLED
from bigbird_jax.text.tokenizer import Tokenizer
from bigbird_jax.training.checkpoints import Checkpoints
from bigbird_jax.training.step import initial_state

# With no training documents at hand, a conversion to AFT takes its mean queries from this.
CALIBRATION_TEXT = (
    "We study how a model reads a long document. Earlier methods compare every word with every "
    "other, which is slow. We propose a simpler method and test it on three data sets. The results "
    "show that it is faster and nearly as accurate, although some questions remain open."
)
OPTIONS = {
    "max_input_length": "data.max_input_length",
    "beams": "decode.beams",
    "min_length": "decode.min_length",
    "max_length": "decode.max_length",
}


class SummarizerWarning(UserWarning):
    """The summaries may not be what the user expects."""


class Result(NamedTuple):
    """A summary, and what it took."""

    text: str
    seconds: float
    """From text to text, without compilation."""
    compile_seconds: float
    encode_seconds: float
    article_tokens: int
    """For an arm with no model, a token is a word."""
    input_tokens: int
    """How many of the article's tokens were read."""
    output_tokens: int


class _Loaded(NamedTuple):
    card: ModelCard
    config: RunConfig
    params: Params


class Summarizer:
    """A model, ready to summarize.

    Args:
        model: A run's folder, a hub id, or a folder with a checkpoint in Hugging Face's format.
        attention: An arm, such as "bayes" or "bayes@attention.block_size=16". By default, the
            model's own attention.
        **options: `max_input_length`, `beams`, `min_length` and `max_length`. By default, the run's
            own, or the checkpoint's own settings for generation.
    """

    def __init__(
        self, model: str | os.PathLike[str], attention: str | None = None, **options: int | None
    ) -> None:
        changes = _changes(attention, options)
        folder = Path(model).expanduser()
        if runs := sorted([*folder.glob("seed_*/run.json"), *folder.glob("*/seed_*/run.json")][:1]):
            raise UserError(f"{model} is not one run's folder. Name one, such as {runs[0].parent}.")
        self._run = _read_run(folder) if (folder / "run.json").exists() else None
        if self._run is None and is_xlnet(os.fspath(model)):
            config, self._seed = RunConfig(system="xlnet"), 0
        elif self._run is None:
            loaded = _load_pretrained(os.fspath(model))
            config, self._seed = loaded.config, 0
        else:
            config, self._seed = self._run
        self.config: RunConfig = _changed(config, changes)
        self._clock = Clock(self.config.quick_compile)
        self._summarize: Callable[[str], Summary]
        self._tokenizer: Tokenizer | None = None
        if not has_model(config):
            self._summarize = functools.partial(_extract, self.config)
        elif config.system in RIVALS:
            rival = self._rival(os.fspath(model), config)
            self._summarize, self._tokenizer = rival.summarize, rival.card.tokenizer
        else:
            if self._run is not None:
                card = _card_of(folder)
                params = _trained(folder, config, card.spec(config, self._seed))
                loaded = _Loaded(card, config, params)
            self.predictor = predictor = Predictor(
                loaded.card, self.config, self._seed, self._clock
            )
            predictor.use(jax.device_put(self._adapted(loaded)))
            self._summarize = lambda text: predictor.summarize(predictor.tokenize(text))
            self._tokenizer = loaded.card.tokenizer

    def summarize(self, text: str, title: str = "") -> Result:
        """The text's summary. A text above `max_input_length` is cut, with a warning.

        A summary that `max_length` cuts ends with its last whole sentence, with a warning. Only
        a tf-idf first stage reads the title.
        """
        if not isinstance(text, str) or not text.strip():
            raise UserError("There is no text to summarize.")
        compiling = self._clock.seconds["compile_seconds"]
        with self._clock.measure() as span:
            given = staged(Document("", text, "", title), self.config, self._seed)
            summary, details = self._summarize(given.article)
        if not has_model(self.config):
            details |= dict.fromkeys(("article_tokens", "input_tokens"), len(text.split()))
        result = Result(
            summary, span.seconds, self._clock.seconds["compile_seconds"] - compiling, **details
        )
        if (cut := result.article_tokens - result.input_tokens) > 0:
            part = "first" if ranking_of(self.config) == "identity" else "best"
            _warn(
                f"Truncated to the {part} {result.input_tokens:,} of {result.article_tokens:,} "
                f"tokens: {cut:,} ({cut / result.article_tokens:.0%}) were not read."
            )
        if self._tokenizer and (share := self._tokenizer.unspelled_share(text)) >= MUCH_UNSPELLED:
            _warn(
                f"The model's tokenizer cannot spell {share:.0%} of the text's characters, and "
                f"read {MARK} in their place. Use a model that knows this script."
            )
        if reads(self.config.system, "decode.") and result.output_tokens > result.article_tokens:
            _warn("The text is so short that its summary is longer, and may be partly invented.")
        if hit_limit(self.config, result.output_tokens):
            result = result._replace(text=whole_sentences(summary))
            ending = "Its unfinished last sentence was left out. " if result.text != summary else ""
            _warn(
                f"The summary was cut at the limit of {self.config.decode.max_length} tokens. "
                f"{ending}Raise the maximum length for more."
            )
        return result

    def _rival(self, name: str, trained: RunConfig) -> Rival:
        kind, folder = RIVALS[trained.system], Path(name).expanduser()
        if self._run is None:
            found = find_encoder(name, trained.system)
            card, params = ModelCard(found.shape, found.tokenizer, "", None), found.params()
        else:
            card = _card_of(folder)
            params = _trained(folder, trained, kind.spec_for(card.shape, trained, self._seed))
        _check_finite(params)
        rival = kind(card, self.config, self._seed, self._clock)
        rival.reopen(folder)
        rival.use(jax.device_put(params))
        return rival

    def _adapted(self, loaded: _Loaded) -> Params:
        """The loaded weights, made to fit the attention and the length that were asked for."""
        old, new, predictor = loaded.config.attention, self.config.attention, self.predictor
        _check_finite(loaded.params)
        if old.mixer == "aft" and old.softmax_decoder != new.softmax_decoder:
            raise UserError("A run that was trained with AFT keeps its attention.softmax_decoder.")
        if old.mixer == "softmax" and new.mixer == "aft":
            _warn(
                "An untuned conversion to AFT is not meant to be used, and its summaries will be "
                "poor. Fine-tune it with the grid, then name that run's folder as the model."
            )
            batch = predictor.batch([predictor.tokenize(CALIBRATION_TEXT, CALIBRATION_TEXT)])
            conversion = self._clock.compiled(functools.partial(convert, predictor.spec))
            return conversion(loaded.params, *batch[:3], batch.target_mask_BxT)
        if old.mixer == "aft" and new.mixer != "aft":
            raise UserError(
                "A run that was trained with AFT takes only aft, aft_sparse or aft_bayes."
            )
        params = stretch_positions(predictor.spec, loaded.params)
        if {k: x.shape for k, x in params.items()} != {
            k: x.shape for k, x in jax.eval_shape(predictor.spec.init).items()
        }:
            raise UserError(
                "The model's weights do not fit those settings. An AFT run keeps its form, and "
                "AFT-full and AFT-local keep their input length."
            )
        return params


def _changes(attention: str | None, options: dict[str, int | None]) -> dict[str, Any]:
    """What the arguments ask for, by config field, and checked before anything is loaded."""
    changes: dict[str, Any] = {}
    if attention is not None:
        name, *points = attention.split("@")
        if name not in ATTENTION_ARMS:
            raise UserError(
                f"There is no attention named {name!r}. {suggest(name, ATTENTION_ARMS)}"
            )
        changes |= ARMS[name]
        for path, _, text in (point.partition("=") for point in points):
            changes[path] = fields.parse(fields.find(RunConfig, path), text)
            if not path.startswith(("attention.", "decode.")):
                raise UserError(f"{path} cannot change here: only attention and decode fields can.")
    for name, value in options.items():
        if name not in OPTIONS:
            raise TypeError(f"Summarizer has no option {name}. {suggest(name, OPTIONS)}")
        if value is not None:
            changes[OPTIONS[name]] = value
    return {k: fields.check(k, fields.find(RunConfig, k), value) for k, value in changes.items()}


def _changed(config: RunConfig, changes: dict[str, Any]) -> RunConfig:
    for name, value in changes.items():
        if not reads(config.system, name) or reads_whole_article(config):
            raise UserError(f"This model, of the system {config.system}, has no use for {name}.")
        config = fields.replace(config, name, value)
    if "decode.min_length" not in changes:
        shortest = min(config.decode.min_length, config.decode.max_length)
        config = fields.replace(config, "decode.min_length", shortest)
        config = fields.replace(config, "decode.pad_short", changes.get("decode.pad_short", False))
    check_together(config)
    return config


def _check_finite(params: Params) -> None:
    if not all(np.isfinite(x).all() for x in params.values()):
        raise UserError("The model is damaged: some of its weights are not finite.")


def _extract(config: RunConfig, article: str) -> Summary:
    text = extract(config, article).text
    return Summary(text, {"encode_seconds": 0.0, "output_tokens": len(text.split())})


def _read_run(folder: Path) -> tuple[RunConfig, int]:
    request = read_record(folder / "run.json") or {}
    if not {"config", "seed"} <= request.keys():
        raise UserError(f"{folder / 'run.json'} is damaged: it has no config or no seed.")
    config = run_config(request["config"])
    if is_upper_bound(config.system, config.extract.method):
        raise UserError(
            f"The run {folder} is an upper bound: it needs a text's reference summary, so it "
            "cannot summarize a new one. Name another run."
        )
    return config, request["seed"]


def _card_of(folder: Path) -> ModelCard:
    if not (folder / "checkpoints").is_dir():
        raise UserError(f"The run {folder} has no checkpoint to summarize with.")
    return ModelCard.load(folder)


def _trained(folder: Path, config: RunConfig, spec: Spec) -> Params:
    like = jax.eval_shape(lambda: initial_state(config.train, spec.init(), spec.precision))
    if (restored := Checkpoints(folder / "checkpoints").restore(like, mend=False)) is None:
        raise UserError(f"The run {folder} has no checkpoint to summarize with.")
    if (step := int(restored[0].step)) < config.train.steps:
        _warn(f"The run is not finished: it has had {step} of its {config.train.steps} steps.")
    return restored[0].params


def _load_pretrained(name: str) -> _Loaded:
    pretrained = find_pretrained(name)
    if "generation_config.json" in pretrained.storage.unreachable:
        _warn("The hub cannot be reached, so any generation_config.json there is not followed.")
    if ignored := generation.not_followed(pretrained.settings):
        _warn(f"These generation settings of {name} are not followed: {', '.join(ignored)}.")
    config = RunConfig(
        attention=pretrained.attention, decode=generation.decode_config(pretrained.settings)
    )
    if pretrained.shape.positions != "relative":
        data = dataclasses.replace(config.data, max_input_length=pretrained.shape.max_positions)
        config = dataclasses.replace(config, data=data)
    first_token = pretrained.settings.get("forced_bos_token_id")
    card = ModelCard(pretrained.shape, pretrained.tokenizer, pretrained.prefix, first_token)
    return _Loaded(card, config, pretrained.params())


def _warn(message: str) -> None:
    warnings.warn(message, SummarizerWarning, stacklevel=3)
