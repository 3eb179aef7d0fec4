"""Work folders' runs, as the report reads them. Nothing here writes, or waits for a run."""

import contextlib
import functools
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bigbird_jax.config import Architecture, RunConfig
from bigbird_jax.config.fields import flatten
from bigbird_jax.config.systems import UPPER_BOUND, stored_traits
from bigbird_jax.metrics import redundancy, rouge
from bigbird_jax.report.events import CURVES, Log, read_log
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.records import DamagedError
from bigbird_jax.study.run_folder import RunFolder, stored_runs

# In a copy without texts, these stand for predictions.jsonl and for the TensorBoard log.
KEPT_PAPERS, KEPT_CURVES = "metrics.jsonl", "curves.json"
TEXTS = ("reference", "prediction")
DEFAULTS = flatten(RunConfig())
RESULT_NUMBERS = (
    "papers_per_second",
    *("train_seconds", "compile_seconds", "peak_memory_bytes", "peak_device_memory_bytes"),
    *("stolen_share", "hit_limit", "text_version"),
)
PAPER_NUMBERS = (
    *("seconds", "encode_seconds", "loss", "loss_tokens", "article_words", "article_tokens"),
    *("input_tokens", "output_tokens", "new_1grams", "new_2grams", "new_3grams"),
)


class Run:
    """One arm with one seed. `source` names its work folder, if the report reads several."""

    def __init__(self, folder: RunFolder, source: str = "") -> None:
        self.folder, self.source, self.arm, self.seed = folder, source, folder.arm, folder.seed
        self.request, self.result = folder.read("run.json") or {}, folder.result()
        with _damage_in(folder.path / "run.json"):
            # A setting that an older version lacked had its default.
            self.settings = DEFAULTS | flatten(self.request["config"])
            self.shared = DEFAULTS | flatten(self.request.get("shared", {}))
            """The study's settings, before the arm's own."""
            self.inputs = dict(self.request["inputs"]) | self.request.get("earlier_inputs", {})
            self.traits = stored_traits(self.request)
            _require_numbers(self.request, (), ("scored_in_training",))
        with _damage_in(folder.path / "result.json"):
            self.status = str(self.result["status"])
            """finished, failed or pending; or incomplete, if it has scores without their papers."""
            self.environment = dict(self.result.get("environment") or {})
            described: dict[str, Any] = rouge.LABELS | (self.result.get("metrics") or {})
            self.metrics = {k: (x["label"], x["higher_is_better"]) for k, x in described.items()}
            _require_numbers(self.result, (), RESULT_NUMBERS)
            for timing in self.result.get("length_trial") or ():
                _require_numbers(timing, ("input_tokens", "encode_seconds", "decode_seconds"))
                timing["id"] = str(timing["id"])
        self.papers = self._read_papers("predictions.jsonl") or self._read_papers(KEPT_PAPERS)
        """Its predictions so far, by id, with word counts and checksums, and perhaps no `TEXTS`."""
        is_whole = self.papers and len(self.papers) == self.result.get("num_examples")
        if self.status == "finished" and not is_whole:
            self.status = "incomplete"

    def __str__(self) -> str:
        path = f"{self.source}/{self.folder.label}" if self.source else self.folder.label
        return self.marked(path)

    def marked(self, name: str) -> str:
        """The name, with a warning if the run saw the references."""
        return f"{name} ({UPPER_BOUND})" if self.traits.is_upper_bound else name

    @property
    def has_model(self) -> bool:
        """Whether it has weights that the grid trains."""
        return self.traits.has_model and not self.result.get("outside")

    @property
    def has_graph(self) -> bool:
        """Whether `attention.mixer` and `attention.graph` say how its model attends."""
        return self.has_model and self.reads("attention.graph")

    def reads(self, name: str) -> bool:
        """Whether the setting can change what the run's system does."""
        return name not in self.traits.unread and not self.result.get("outside")

    @functools.cached_property
    def papers_with_repetition(self) -> list[dict[str, Any]]:
        """Apart from `papers`, since splitting sentences takes time that a table does not need."""
        return [
            redundancy.repetition(paper["prediction"]) | paper if "prediction" in paper else paper
            for paper in self.papers
        ]

    @functools.cached_property
    def architecture(self) -> Architecture | None:
        """Its model's shape, if that is known. The default shape is the default checkpoint's."""
        if (card := self.folder.read("model.json")) is None:
            return Architecture() if self.settings["model.init"] == DEFAULTS["model.init"] else None
        with _damage_in(self.folder.path / "model.json"):
            return Architecture(**card["architecture"])

    @functools.cached_property
    def log(self) -> Log:
        """Its learning curves and block graph."""
        if (kept := self.folder.read(KEPT_CURVES)) is None:
            return read_log(self.folder.events)
        with _damage_in(self.folder.path / KEPT_CURVES):
            curves = {name: {int(k): float(x) for k, x in kept[name].items()} for name in CURVES}
        return Log(curves, None)

    def _read_papers(self, name: str) -> list[dict[str, Any]]:
        path, papers = self.folder.path / name, []
        try:
            # A run may be writing the last line at this moment.
            whole = path.read_bytes().rpartition(b"\n")[0]
        except FileNotFoundError:
            return []
        for number, line in enumerate(whole.splitlines(), 1):
            with _damage_in(path, f"line {number}: "):
                paper = json.loads(line)
                _require_numbers(paper, (), (*PAPER_NUMBERS, *self.metrics))
                if "reference_digest" not in paper:
                    paper |= _about_texts(paper)
                _require_numbers(paper, (*rouge.KINDS, "reference_words", "summary_words"))
                papers.append(paper | {"id": str(paper["id"])})
        return sorted(papers, key=lambda paper: (paper["id"], paper["reference_digest"]))


def read_runs(*workdirs: Path) -> list[Run]:
    """Every run that has been started, by name. Raises `UserError` for what is no work folder."""
    names, runs = [path.resolve().name for path in workdirs], []
    for workdir, name in zip(workdirs, names, strict=True):
        source = name if names.count(name) == 1 else str(workdir)
        runs += [Run(x, source if len(workdirs) > 1 else "") for x in require_runs(workdir)]
    return sorted(runs, key=_place)


def require_runs(workdir: Path) -> list[RunFolder]:
    """The runs' folders. Raises `UserError` if this is no work folder."""
    if folders := stored_runs(workdir):
        return folders
    problem = "holds no runs (ARM/seed_N/run.json)" if workdir.is_dir() else "is not a folder"
    raise UserError(f"{workdir} {problem}. Give the --workdir of a grid.")


def _about_texts(paper: dict[str, Any]) -> dict[str, int]:
    return {
        **{f"{x}_digest": zlib.crc32(paper[x].encode(errors="replace")) for x in TEXTS},
        "reference_words": len(paper["reference"].split()),
        "summary_words": len(paper["prediction"].split()),
    }


def _require_numbers(
    record: dict[str, Any], needed: Sequence[str], optional: Sequence[str] = ()
) -> None:
    for name in (*needed, *(name for name in optional if record.get(name) is not None)):
        if not math.isfinite(record[name]):
            raise ValueError(f"{name} is {record[name]}")


@contextlib.contextmanager
def _damage_in(path: Path, where: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(path, f"{where}{error!r}") from error


def _place(run: Run) -> tuple[Any, ...]:
    # A sweep's points go in the order of their numbers: 64 before 128.
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", run.arm)
    name = [float(part) if i % 2 else part for i, part in enumerate(parts)]
    return run.traits.is_upper_bound, not run.has_model, name, run.arm, run.seed
