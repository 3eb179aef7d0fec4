"""The `model` benchmark: one summary and one training step, through the grid's own programs."""

import dataclasses
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bigbird_jax.bench import subject
from bigbird_jax.bench.process import BenchmarkFailed
from bigbird_jax.bench.race import Entry, Race, check_close
from bigbird_jax.bench.settings import ModelSettings
from bigbird_jax.config import DecodeConfig
from bigbird_jax.data.batches import Batch
from bigbird_jax.models.pretrained import find_pretrained
from bigbird_jax.models.transformer import Params
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.timing import Clock
from bigbird_jax.systems.model import Reading
from bigbird_jax.systems.transformer import EncoderDecoder
from bigbird_jax.training.step import initial_state, train_step

NOTES = [
    "Every summary has the same number of tokens, and repeats no trigram. The peers compute full "
    "attention. Each gave our full arm's log-probabilities; in float32 on a CPU, its tokens too, "
    "but for CTranslate2's beam search, which scores banned tokens differently.",
    "A training step has no dropout, clips the gradient and applies Adam. Hugging Face's first "
    "gave our full arm's loss, and in float32 its gradient norm.",
]
ARMS = ("bigbird", "bayes", "full")
SUMMARIZERS = {"huggingface": "HuggingFace", "ctranslate2": "CTranslate2"}
# Imported only when called, so that a machine without PyTorch shows its peers as missing.
_peers = functools.partial(importlib.import_module, "bigbird_jax.bench.model_peers")


def run(settings: ModelSettings) -> dict[str, Any]:
    """A table for each part, and our speed over each peer's."""
    contest, tables, ratios = _Contest(settings), [], []
    for part in settings.only or ("greedy", "beam", "train"):
        if part == "train":
            race, pairs = contest.training(), [("bigbird", "huggingface")]
        else:
            race = contest.summarizing(1 if part == "greedy" else settings.beams)
            pairs = [(arm, peer) for arm in ARMS for peer in SUMMARIZERS]
        tables.append(race.run(settings.repeats))
        ratios += [race.speed_over(*pair) for pair in pairs]
    return {"tables": tables, "ratios": ratios, "notes": NOTES}


class _Contest:
    """The weights, the paper and the peers, which the parts share."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings, self._pretrained = settings, find_pretrained(settings.model)
        if self._pretrained.family != "t5":
            raise UserError(f"The peers are set up for T5, which {settings.model} is not.")
        # The peers read the files that we did, since they know nothing of NAME@REVISION.
        self._folder = str(self._pretrained.storage.need("config.json").parent)
        self._params: Params = jax.device_put(self._pretrained.params())
        self._full = self._system("full")
        self._batch: Batch = subject.paper(self._full)
        self._source: list[int] = self._batch.source_BxS[0].tolist()
        self._loaded: dict[str, Any] = {}
        self._agreeing: set[str] = set()

    def summarizing(self, beams: int) -> Race:
        """Three arms and two peers."""
        settings, count = self._settings, self._settings.summary_length
        search = "greedy" if beams == 1 else f"beam {beams}"
        race = Race(f"{search}, {settings.length:,} tokens in, {count} out", settings.without)
        decode, summaries = DecodeConfig(beams, count, count), {}
        for name, system in self._arms(ARMS, decode).items():
            entry = Entry(functools.partial(_summarize, system, subject.reading(self._batch)), list)
            summaries[name] = race.add(name, entry, path=system.attention_path())
            _check_length(name, summaries[name], count)
        for name in SUMMARIZERS:
            race.add_peer(
                name,
                functools.partial(self._peer_summarizer, name, decode),
                functools.partial(self._check_summary, name, beams, summaries["full"]),
            )
        return race

    def training(self) -> Race:
        """bigbird and Hugging Face."""
        s = self._settings
        race = Race(f"training step, {s.length:,} tokens in, {s.summary_length} out", s.without)
        for name, system in self._arms(("bigbird",), DecodeConfig()).items():
            race.add(name, self._stepper(system), path=system.attention_path())

        def check(theirs: dict[str, Any]) -> None:
            ours = self._stepper(self._full)()
            # In 16 bits a step may overflow, and autocast can move T5's gradient norm by a sixth.
            for key in ["loss", "gradient_norm"] if s.precision == "float32" else ["loss"]:
                check_close(f"huggingface's {key}", float(theirs[key]), ours[key], s.precision)

        arguments = self._folder, s.precision, self._full.config.train, self._batch
        race.add_peer("huggingface", lambda: _peers().training_step(*arguments), check)
        return race

    def _system(self, arm: str, **changes: Any) -> EncoderDecoder:
        s = self._settings
        config = subject.config(s, arm, s.length, s.summary_length, changes.pop("fused", True))
        system = subject.system(self._pretrained, dataclasses.replace(config, **changes))
        system.use(self._params)
        return system

    def _arms(self, arms: tuple[str, ...], decode: DecodeConfig) -> dict[str, EncoderDecoder]:
        """Each arm, and bigbird unfused too where that is another path."""
        systems = {arm: self._system(arm, decode=decode) for arm in arms}
        unfused = self._system("bigbird", decode=decode, fused=False)
        if unfused.attention_path() != systems["bigbird"].attention_path():
            systems["bigbird unfused"] = unfused
        return systems

    def _stepper(self, system: EncoderDecoder) -> Entry:
        spec, config = system.spec, system.config.train
        step = Clock().compiled(functools.partial(train_step, spec, config), donate_argnums=0)
        state = initial_state(config, jax.tree.map(jnp.copy, self._params), spec.precision)

        def start() -> dict[str, Array]:
            nonlocal state
            state, metrics = step(state, self._batch)
            return metrics

        return Entry(start, lambda metrics: jax.block_until_ready((metrics, state))[0])

    def _peer_summarizer(self, name: str, decode: DecodeConfig) -> Entry:
        if name not in self._loaded:
            kind = getattr(_peers(), SUMMARIZERS[name])
            self._loaded[name] = kind(self._folder, self._settings.precision)
        return self._loaded[name].summarizer(self._source, decode)

    def _check_summary(self, name: str, beams: int, ours: list[int], theirs: list[int]) -> None:
        precision = self._settings.precision
        _check_length(name, theirs, len(ours))
        # Coarser rounding sends two correct searches apart at their first near tie. And CTranslate2
        # ranks beams by another score, since it shares out the probability of the banned tokens.
        is_exact = precision == "float32" and jax.default_backend() == "cpu"
        if is_exact and (name != "ctranslate2" or beams == 1) and theirs != ours:
            place = np.argmax(np.not_equal(theirs, ours))
            raise BenchmarkFailed(f"{name}'s summary differs from ours from token {place + 1} on.")
        if name not in self._agreeing:
            got = self._loaded[name].log_probs(self._source, self._batch.target_BxT[0].tolist())
            check_close(f"{name}'s log-probability", got, self._log_probs, precision)
            self._agreeing.add(name)

    @functools.cached_property
    def _log_probs(self) -> Array:
        """Of each token of the paper's target, under full attention."""

        @jax.jit
        def score(params: Params, batch: Batch) -> Array:
            model = self._full.spec.bind(params)
            memory, _ = model.encode(batch.source_BxS, batch.source_mask_BxS)
            logits, _ = model.decode(memory, batch.source_mask_BxS, batch.previous_BxT)
            return jnp.take_along_axis(jax.nn.log_softmax(logits[0]), batch.target_BxT.T, 1)[:, 0]

        return score(self._params, self._batch)


def _summarize(system: EncoderDecoder, reading: Reading) -> list[int]:
    return system.generate(reading, system.encode(reading))


def _check_length(name: str, summary: list[int], wanted: int) -> None:
    if len(summary) != wanted:
        raise BenchmarkFailed(f"{name} wrote {len(summary)} tokens, not {wanted}.")
