"""The `model` benchmark: summaries and a training step, through the grid's own programs."""

import dataclasses
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bigbird_jax.bench import limits, subject
from bigbird_jax.bench.process import BenchmarkFailed
from bigbird_jax.bench.race import Entry, Part, Race, check_close
from bigbird_jax.bench.settings import ModelSettings
from bigbird_jax.config import DecodeConfig, fields
from bigbird_jax.data.batches import Batch
from bigbird_jax.models.pretrained import find_pretrained
from bigbird_jax.models.transformer import Params
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.timing import Clock
from bigbird_jax.systems.transformer import EncoderDecoder
from bigbird_jax.training.step import initial_state, train_step

NOTES = [
    "Every summary has the same number of tokens, and repeats no trigram. The peers compute full "
    "attention. Each gave our full arm's log-probabilities; in float32 on a CPU, its tokens too, "
    "but for CTranslate2's beam search, which scores banned tokens differently.",
    "A token's bytes are the decoder's weights, the encoder's keys and values, and those of "
    "earlier tokens. The memory's rate is the best at which a plain loop read half a gigabyte.",
    "A training step has no dropout, clips the gradient and applies Adam. Hugging Face's first "
    "gave our full arm's loss, and in float32 its gradient norm.",
]
ARMS = ("bigbird", "bayes", "full")
INT8_ARMS = ("bigbird", "full")
# Each peer's class in model_peers.py.
PEERS = {
    "huggingface": "HuggingFace",
    "ctranslate2": "CTranslate2",
    "ctranslate2 int8": "CTranslate2",
}
Summaries = list[list[int]]
# Imported only when called, so that a machine without PyTorch shows its peers as missing.
_peers = functools.partial(importlib.import_module, "bigbird_jax.bench.model_peers")


def run(settings: ModelSettings) -> dict[str, Any]:
    """The tables of each part, and the ratios between their rows."""
    contest, searches = _Contest(settings), (1, settings.beams)
    parts: dict[str, list[Callable[[], Part]]] = {
        "greedy": [functools.partial(contest.summarizing, 1)],
        "beam": [functools.partial(contest.summarizing, settings.beams)],
        "token": [contest.tokens],
        "batch": [functools.partial(contest.batches, beams) for beams in searches],
        "long": [functools.partial(contest.long_paper, beams) for beams in searches],
        "train": [contest.training],
    }
    results = [race() for name in settings.only or parts for race in parts[name]]
    return {
        "tables": [table for table, _ in results],
        "ratios": [each for _, ratios in results for each in ratios],
        "notes": NOTES,
    }


class _Contest:
    """The weights, the paper and the peers, which the parts share."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings, self._pretrained = settings, find_pretrained(settings.model)
        if self._pretrained.family != "t5":
            raise UserError(f"The peers are set up for T5, which {settings.model} is not.")
        # The peers read the files that we did, since they know nothing of NAME@REVISION.
        self._folder = str(self._pretrained.storage.need("config.json").parent)
        self._params: Params = jax.device_put(self._pretrained.params())
        self._full = self._system("full", DecodeConfig())
        self._batch: Batch = subject.paper(self._full)
        self._source: list[int] = self._batch.source_BxS[0].tolist()
        self._loaded: dict[str, Any] = {}
        self._agreeing: set[str] = set()

    def summarizing(self, beams: int) -> Part:
        """Three arms and two peers, and in int8 two arms and one peer."""
        race, decode, summaries = self._race(beams), self._decode(beams), {}
        rounded = {f"{x} int8": self._system(x, self._decode(beams, "int8")) for x in INT8_ARMS}
        for name, system in (self._arms(ARMS, decode) | rounded).items():
            summaries[name] = self._add_summarizer(race, name, system, self._batch)
        for name in PEERS:
            self._add_peer(race, name, decode, [self._source], summaries["full"])
        pairs = [(arm, peer) for arm in ARMS for peer in ("huggingface", "ctranslate2")]
        pairs += [(arm, "ctranslate2 int8") for arm in rounded]
        return race.run(self._settings.repeats), [race.speed_over(*pair) for pair in pairs]

    def tokens(self) -> Part:
        """The search alone, beside the time that it takes to read what each token must."""
        s, sizes = self._settings, {}
        race, reading = (
            Race(f"search alone, {s.summary_length} tokens"),
            subject.reading(self._batch),
        )
        for beams, precision in itertools.product((1, s.beams), ("float32", "int8")):
            system = self._system("bigbird", self._decode(beams, precision))
            name = _search_name(beams) + (" int8" if precision == "int8" else "")
            race.add(
                name, Entry(functools.partial(system.generate, reading, system.encode(reading)))
            )
            sizes[name] = limits.bytes_per_token(system)
        race.add("memory", limits.reading_memory())
        table = race.run(s.repeats)
        rate = limits.BYTES_READ / table["entries"].pop()["seconds"]["min"]
        table["tokens"] = {
            x["name"]: {
                "seconds": x["seconds"]["median"] / s.summary_length,
                "bytes": sizes[x["name"]],
                "bytes_per_second": rate,
                "limit_seconds": sizes[x["name"]] / rate,
            }
            for x in table["entries"]
        }
        floors = {name: s.summary_length * size / rate for name, size in sizes.items()}
        ratios = [race.share_of_rate(name, x, "memory's rate") for name, x in floors.items()]
        return table, [
            *ratios,
            {"ratio": "int8's next-token KL, in millinats", "value": self._int8_kl()},
        ]

    def batches(self, beams: int) -> Part:
        """bigbird and CTranslate2 in int8, each given all the papers at once."""
        s = self._settings
        decode = dataclasses.replace(self._decode(beams, "int8"), batch_size=s.batch_size)
        race, system = (
            self._race(beams, f"{s.batch_size} papers of "),
            self._system("bigbird", decode),
        )
        # The same paper, begun at different places.
        words, end = self._source[:-1], self._source[-1:]
        starts = [len(words) * i // s.batch_size for i in range(s.batch_size)]
        sources = [words[start:] + words[:start] + end for start in starts]
        readings = [
            subject.reading(self._batch._replace(source_BxS=np.array([x], np.int32)))
            for x in sources
        ]
        entry = Entry(lambda: system.batches.generate(readings)[0], list)
        summaries = race.add("bigbird int8", entry, path=system.attention_path())
        _check_lengths("bigbird int8", summaries, s.summary_length)
        self._add_peer(race, "ctranslate2 int8", decode, sources, summaries)
        return race.run(s.repeats), [race.speed_over("bigbird int8", "ctranslate2 int8")]

    def long_paper(self, beams: int) -> Part:
        """Our own full attention, against bayes in the encoder and in cross-attention."""
        s, decode = self._settings, self._decode(beams)
        race = Race(f"{_search_name(beams)}, {s.long_length:,} tokens in, {s.summary_length} out")
        for arm, cross_graph in (("bayes", "bayes"), ("full", "dense")):
            system = self._system(arm, decode, s.long_length, cross_graph=cross_graph)
            self._add_summarizer(race, arm, system, subject.paper(system))
        return race.run(s.repeats), [race.speed_over("bayes", "full")]

    def training(self) -> Part:
        """bigbird and Hugging Face, and one large product."""
        s = self._settings
        race = Race(f"training step, {s.length:,} tokens in, {s.summary_length} out", s.without)
        systems = self._arms(("bigbird",), DecodeConfig())
        for name, system in systems.items():
            race.add(name, self._stepper(system), path=system.attention_path())

        def check(theirs: dict[str, Any]) -> None:
            ours = self._stepper(self._full)()
            # In 16 bits a step may overflow, and autocast can move T5's gradient norm by a sixth.
            for key in ["loss", "gradient_norm"] if s.precision == "float32" else ["loss"]:
                check_close(f"huggingface's {key}", float(theirs[key]), ours[key], s.precision)

        arguments = self._folder, s.precision, self._full.config.train, self._batch
        race.add_peer("huggingface", lambda: _peers().training_step(*arguments), check)
        flops = limits.training_flops(systems["bigbird"])
        table = race.run_beside_matmul(s.repeats, flops, s.length, s.precision)
        share = race.share_of_rate("bigbird", table["floor"]["seconds"])
        return table, [race.speed_over("bigbird", "huggingface"), share]

    def _race(self, beams: int, papers: str = "") -> Race:
        s = self._settings
        work = f"{_search_name(beams)}, {papers}{s.length:,} tokens in, {s.summary_length} out"
        return Race(work, s.without)

    def _decode(self, beams: int, precision: str = "float32") -> DecodeConfig:
        count = self._settings.summary_length
        return DecodeConfig(beams, count, count, precision=precision)

    def _system(
        self, arm: str, decode: DecodeConfig, length: int = 0, **attention: Any
    ) -> EncoderDecoder:
        s = self._settings
        config = subject.config(s, arm, length or s.length, s.summary_length)
        config = fields.changed(
            dataclasses.replace(config, decode=decode), {"attention": attention}
        )
        system = subject.system(self._pretrained, config)
        system.use(self._params)
        return system

    def _arms(self, arms: tuple[str, ...], decode: DecodeConfig) -> dict[str, EncoderDecoder]:
        """Each arm, and bigbird unfused too where that is another path."""
        systems = {arm: self._system(arm, decode) for arm in arms}
        unfused = self._system("bigbird", decode, fused=False)
        if unfused.attention_path() != systems["bigbird"].attention_path():
            systems["bigbird unfused"] = unfused
        return systems

    def _add_summarizer(
        self, race: Race, name: str, system: EncoderDecoder, paper: Batch
    ) -> Summaries:
        reading = subject.reading(paper)
        entry = Entry(lambda: [system.generate(reading, system.encode(reading))], list)
        summaries = race.add(name, entry, path=system.attention_path())
        _check_lengths(name, summaries, self._settings.summary_length)
        return summaries

    def _stepper(self, system: EncoderDecoder) -> Entry:
        spec, config = system.spec, system.config.train
        step = Clock().compiled(functools.partial(train_step, spec, config), donate_argnums=0)
        state = initial_state(config, jax.tree.map(jnp.copy, self._params), spec.precision)

        def start() -> dict[str, Array]:
            nonlocal state
            state, metrics = step(state, self._batch)
            return metrics

        return Entry(start, lambda metrics: jax.block_until_ready((metrics, state))[0])

    def _add_peer(
        self, race: Race, name: str, decode: DecodeConfig, sources: list[list[int]], ours: Summaries
    ) -> None:
        precision = "int8" if name.endswith("int8") else self._settings.precision

        def build() -> Entry:
            if name not in self._loaded:
                self._loaded[name] = getattr(_peers(), PEERS[name])(self._folder, precision)
            return self._loaded[name].summarizer(sources, decode)

        def check(theirs: Summaries) -> None:
            _check_lengths(name, theirs, self._settings.summary_length)
            # Coarser rounding sends two correct searches apart at their first near tie. And
            # CTranslate2 ranks beams otherwise: it shares out the banned tokens' probability.
            is_exact = precision == "float32" and jax.default_backend() == "cpu"
            if is_exact and (name != "ctranslate2" or decode.beams == 1) and theirs != ours:
                place = np.argmax(np.not_equal(theirs[0], ours[0]))
                raise BenchmarkFailed(
                    f"{name}'s summary differs from ours from token {place + 1} on."
                )
            if name not in self._agreeing:
                target_T = self._batch.target_BxT[0]
                got = self._loaded[name].log_probs(self._source, target_T.tolist())
                wanted = self._log_probs[np.arange(len(target_T)), target_T]
                check_close(f"{name}'s log-probability", got, wanted, precision)
                self._agreeing.add(name)

        race.add_peer(name, build, check)

    @functools.cached_property
    def _log_probs(self) -> Array:
        """[T, V]: along the paper's target, under full attention, in one pass."""

        @jax.jit
        def score(params: Params, batch: Batch) -> Array:
            model = self._full.spec.bind(params)
            memory, _ = model.encode(batch.source_BxS, batch.source_mask_BxS)
            logits, _ = model.decode(memory, batch.source_mask_BxS, batch.previous_BxT)
            return jax.nn.log_softmax(logits[0])

        return score(self._params, self._batch)

    def _int8_kl(self) -> float:
        """1000 times the mean KL from those to the same in int8, decoded step by step."""
        system, batch = self._system("full", self._decode(1, "int8")), self._batch

        @jax.jit
        def score(weights: Any, memory: Array) -> Array:
            step, cache = system.start_decoding(
                weights, memory, batch.source_mask_BxS, system.config.decode
            )
            tokens = batch.previous_BxT.T[:, :, None], jnp.arange(batch.previous_BxT.shape[1])
            _, logits = jax.lax.scan(lambda cache, x: step(*x, cache)[::-1], cache, tokens)
            return jax.nn.log_softmax(logits[:, 0, 0])

        log_q_TxV = score(system.search_weights, system.encode(subject.reading(batch)))
        return 1000 * float(
            (jnp.exp(self._log_probs) * (self._log_probs - log_q_TxV)).sum(1).mean()
        )


def _search_name(beams: int) -> str:
    return "greedy" if beams == 1 else f"beam {beams}"


def _check_lengths(name: str, summaries: Summaries, wanted: int) -> None:
    for summary in summaries:
        if len(summary) != wanted:
            raise BenchmarkFailed(f"{name} wrote {len(summary)} tokens, not {wanted}.")
