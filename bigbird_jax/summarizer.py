"""Summarizing one's own texts, with a finished run or a pretrained model under any attention."""

import dataclasses
import functools
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bigbird_jax.config import ARMS, RunConfig, fields
from bigbird_jax.config.arms import check_together
from bigbird_jax.config.loading import run_config
from bigbird_jax.errors import UserError, suggest
from bigbird_jax.models.conversion import convert, stretch_positions
from bigbird_jax.models.pretrained import find_pretrained, generation
from bigbird_jax.models.transformer import Params
from bigbird_jax.study.run_folder import read_record
from bigbird_jax.systems.predictor import ModelCard, Predictor
from bigbird_jax.timing import Clock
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
    input_tokens: int
    """How many of the article's tokens were read."""
    output_tokens: int


class _Loaded(NamedTuple):
    card: ModelCard
    config: RunConfig
    seed: int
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
        loaded = (
            _load_run(folder)
            if (folder / "run.json").exists()
            else _load_pretrained(os.fspath(model))
        )
        config = loaded.config
        for name, value in changes.items():
            config = fields.replace(config, name, value)
        if "decode.min_length" not in changes:
            shortest = min(config.decode.min_length, config.decode.max_length)
            config = fields.replace(config, "decode.min_length", shortest)
        check_together(config)
        self.config: RunConfig = config
        self._clock = Clock(config.quick_compile)
        self.predictor = Predictor(loaded.card, config, loaded.seed, self._clock)
        self.predictor.use(jax.device_put(self._adapted(loaded)))

    def summarize(self, text: str) -> Result:
        """The text's summary. A text above `max_input_length` is cut, with a warning."""
        if not isinstance(text, str) or not text.strip():
            raise UserError("There is no text to summarize.")
        compiling = self._clock.seconds["compile_seconds"]
        with self._clock.measure() as span:
            summary, details = self.predictor.summarize(self.predictor.tokenize(text))
        result = Result(
            summary, span.seconds, self._clock.seconds["compile_seconds"] - compiling, **details
        )
        if (cut := result.article_tokens - result.input_tokens) > 0:
            _warn(
                f"Truncated to the first {result.input_tokens:,} of {result.article_tokens:,} "
                f"tokens: {cut:,} ({cut / result.article_tokens:.0%}) were not read."
            )
        return result

    def _adapted(self, loaded: _Loaded) -> Params:
        """The loaded weights, made to fit the attention and the length that were asked for."""
        old, new, predictor = loaded.config.attention, self.config.attention, self.predictor
        if not all(np.isfinite(x).all() for x in loaded.params.values()):
            raise UserError("The model is damaged: some of its weights are not finite.")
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
        if name not in (known := [arm for arm in ARMS if arm != "lead"]):
            raise UserError(f"There is no attention named {name!r}. {suggest(name, known)}")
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


def _load_run(folder: Path) -> _Loaded:
    request = read_record(folder / "run.json") or {}
    if not {"config", "seed"} <= request.keys():
        raise UserError(f"{folder / 'run.json'} is damaged: it has no config or no seed.")
    config, seed = run_config(request["config"]), request["seed"]
    if config.system != "transformer" or not (folder / "checkpoints").is_dir():
        raise UserError(f"The run {folder} has no checkpoint to summarize with.")
    card = ModelCard.load(folder)
    spec = card.spec(config, seed)
    like = jax.eval_shape(lambda: initial_state(config.train, spec.init(), spec.precision))
    if (restored := Checkpoints(folder / "checkpoints").restore(like, mend=False)) is None:
        raise UserError(f"The run {folder} has no checkpoint to summarize with.")
    if (step := int(restored[0].step)) < config.train.steps:
        _warn(f"The run is not finished: it has had {step} of its {config.train.steps} steps.")
    return _Loaded(card, config, seed, restored[0].params)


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
    return _Loaded(card, config, 0, pretrained.params())


def _warn(message: str) -> None:
    warnings.warn(message, SummarizerWarning, stacklevel=3)
