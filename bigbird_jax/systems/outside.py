"""Another system's summaries, read from a file, as an arm."""

import collections
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from bigbird_jax.config import DataConfig, RunConfig
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document, Skipped
from bigbird_jax.data.formats.streams import on_disk
from bigbird_jax.data.records import field_name, field_text, is_missing
from bigbird_jax.data.user_files import file_records
from bigbird_jax.runtime import files
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.systems.base import System

NEEDED = "Give a table or JSON Lines file with the fields `id` and `prediction`."


class Outside(System):
    """Its first stage looks up each paper's summary by the paper's id."""

    READS = ("predictions",)
    IS_OUTSIDE = True

    @classmethod
    def inputs(cls, config: RunConfig) -> dict[str, str]:
        if not (path := Path(config.predictions).expanduser()).is_file():
            raise UserError(f"There is no file of predictions {config.predictions!r}. {NEEDED}")
        return {"outside summaries": files.digest(path)}

    def prepare(self, corpus: Corpus) -> list[str]:
        """Refuses a file that cannot be paired, paper by paper, with the other arms."""
        path, given = self.config.predictions, self._summaries
        scored = collections.Counter(x.id for x in corpus.scored(self.config.eval))
        unknown = given.keys() - scored.keys()
        for split in dict.fromkeys([self.config.eval.split, *corpus.splits]):
            unknown -= {x.id for x in corpus.splits[split]} if unknown else set()
        faults = {
            "missing": [id_ for id_ in scored if id_ not in given],
            "doubled": [id_ for id_, texts in given.items() if len(texts) > 1],
            "unknown": sorted(unknown),
            "shared by several scored papers": [id_ for id_, n in scored.items() if n > 1],
        }
        if counts := [f"{len(x):,} {fault} (such as {x[0]!r})" for fault, x in faults.items() if x]:
            raise UserError(
                f"The ids in {path} do not match the corpus: {', '.join(counts)}. Give one "
                f"prediction for each of the {scored.total():,} scored {self.config.eval.split} "
                "papers, whose ids are in any run's predictions.jsonl."
            )
        empty = sum(not given[id_][0] for id_ in scored)
        return [f"Warning: {empty:,} of the scored predictions in {path} are empty."] * bool(empty)

    def load(self) -> None:
        raise UserError("This run's summaries came from a file, so it cannot summarize a new text.")

    def first_stage(self, document: Document) -> Document:
        return document._replace(article=self._summaries[document.id][0])

    def summarize(self, article: str) -> str:
        return article

    @functools.cached_property
    def _summaries(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        try:
            for id_, text in _read(Path(self.config.predictions).expanduser(), self.config.data):
                found.setdefault(id_, []).append("" if is_missing(text) else text)
        except UserError as error:
            # The readers speak of a corpus's fields.
            problem, is_about_fields, _ = str(error).partition(" Name it with")
            problem = problem.replace("no article:", "no id:").replace(
                "no summary", "no prediction"
            )
            raise UserError(f"{problem} {NEEDED}" if is_about_fields else problem) from error
        return found


def _read(path: Path, data: DataConfig) -> Iterator[tuple[str, str]]:
    """Each id and prediction, which a corpus's readers take for an article and its summary."""
    config = DataConfig(article_field="id", summary_field="prediction", encoding=data.encoding)
    for item in file_records(on_disk(path), config, []):
        if isinstance(item, Skipped):
            raise UserError(f"Cannot read a prediction, for {item.reason}: {item.where}.")
        where, record = item
        if not isinstance(record, Mapping):
            raise UserError(f"{where}: a record must be an object. {NEEDED}")
        id_, text = (record[field_name(x, record, config, where)] for x in ("article", "summary"))
        yield str(id_).strip(), field_text(text, f"{where}: the prediction")
