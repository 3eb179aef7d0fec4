"""The one interface through which the grid and `Summarizer` meet every system."""

import abc
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from bigbird_jax.config import RunConfig, plugins
from bigbird_jax.config.systems import ranking_of
from bigbird_jax.data import first_stage
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.hosts import ALONE, Hosts
from bigbird_jax.runtime.monitor import SILENT, Monitor
from bigbird_jax.runtime.timing import Clock

if TYPE_CHECKING:
    from bigbird_jax.systems.starts import Start


@dataclasses.dataclass(frozen=True)
class RunContext:
    """What a run gives its system."""

    config: RunConfig
    seed: int = 0
    folder: Path = Path()
    """The run's own folder, where `fit` saves and `load` reads."""
    clock: Clock = dataclasses.field(default_factory=Clock)
    monitor: Monitor = SILENT
    hosts: Hosts = ALONE
    """Every process fits, and each summarizes some papers. Only the leader touches `folder`."""
    start: "Start | None" = None
    """Where a model's weights come from. None is from scratch."""


class Fitted(NamedTuple):
    """What was fitted. None where it does not apply."""

    steps: int | None = None
    parameters: int | None = None
    changed: bool = False
    """Whether it learned anything just now, which outdates any predictions in the folder."""
    attention_path: str | None = None
    """The back end that computes the encoder's attention here."""
    head_parameters: int | None = None
    """Those of the parameters that are in a head on top of a pretrained encoder."""


class Summary(NamedTuple):
    """A summary, with further fields for its line in predictions.jsonl."""

    text: str
    details: dict[str, Any]


class Loss(NamedTuple):
    """The cross-entropy of a reference summary, summed over its tokens."""

    nats: float
    tokens: int


class System(abc.ABC):
    """One kind of arm. Only `summarize` is needed.

    A run builds it, calls `fit`, and has it summarize. `Summarizer` calls `load` in place of `fit`.
    """

    READS: ClassVar[tuple[str, ...]] = ("",)
    """Prefixes of the settings that it depends on, such as "decode.". By default, all of them."""
    HAS_MODEL: ClassVar[bool] = False
    """Whether it is a `ModelSystem`, whose weights the grid trains."""
    IS_OUTSIDE: ClassVar[bool] = False
    """Whether its summaries were made elsewhere, so that it has no timings and no seeds."""

    @dataclasses.dataclass(frozen=True)
    class Options:
        """A subclass's own settings, which `system_options` sets, and `self.options` holds."""

    def __init__(self, context: RunContext) -> None:
        self.context, self.config, self.clock = context, context.config, context.clock
        self.options: Any = plugins.configured(self.config, "system")

    @classmethod
    def reads(cls, config: RunConfig, name: str) -> bool:
        """Whether the setting with this dotted name can change what the system does."""
        return name.startswith(cls.READS)

    @classmethod
    def complete(cls, config: RunConfig) -> RunConfig:
        """The config with the system's own defaults. Raises `UserError` if it does not suit."""
        return config

    @classmethod
    def inputs(cls, config: RunConfig) -> dict[str, str]:
        """Digests of any files that it reads, by a name for each. A run records them."""
        return {}

    def prepare(self, corpus: Corpus) -> list[str]:
        """Checks and caches what it can before any run starts. Returns notes for the user."""
        return []

    def fit(self, corpus: Corpus) -> Fitted | None:
        """Learns from `corpus.splits["train"]`. It is called again whenever a run resumes."""
        return None

    def load(self) -> None:
        """Reads what `fit` saved in `context.folder`."""
        if type(self).fit is not System.fit:
            raise UserError(
                f"The system {self.config.system} has a method fit, so it needs a method load, "
                "which reads what fit saved in self.context.folder."
            )

    def first_stage(self, document: Document) -> Document:
        """The document with the article that `summarize` is given. Only this sees the reference."""
        return first_stage.ranked(document, ranking_of(self.config), self.context.seed)

    @abc.abstractmethod
    def summarize(self, article: str) -> str | Summary:
        """The article's summary. This call and the first stage are what is timed."""

    @property
    def batch_capacity(self) -> int:
        """The most articles that `summarize_batch` takes."""
        return 1

    @property
    def articles_at_once(self) -> int:
        """How many articles of a stream to gather and sort by length, before any is written out."""
        return 4 * self.batch_capacity if self.batch_capacity > 1 else 1

    def summarize_batch(self, articles: Sequence[str]) -> list[Summary]:
        """A summary of each, where that is quicker together."""
        return [summary_of(self, article) for article in articles]

    def loss(self, document: Document) -> Loss | None:
        """The reference's cross-entropy, or None if the system gives no probabilities."""
        return None

    def time_at_lengths(self, article: str) -> list[dict[str, Any]]:
        """Timings of the article cut to several lengths, with the output's length fixed."""
        return []


def by_length(articles: Sequence[str], size: int) -> list[list[int]]:
    """The articles' places, in batches of `size` that are of like length, the longest first."""
    places = sorted(range(len(articles)), key=lambda place: -len(articles[place]))
    return [places[start : start + size] for start in range(0, len(places), size)]


def summary_of(system: System, article: str) -> Summary:
    """What the system makes of the article. Raises `UserError` if that is no text."""
    summary = system.summarize(article)
    if not isinstance(summary, str | Summary):
        raise UserError(
            f"The system {system.config.system} must return a str from summarize, not "
            f"{type(summary).__name__}."
        )
    return Summary(summary, {}) if isinstance(summary, str) else summary
