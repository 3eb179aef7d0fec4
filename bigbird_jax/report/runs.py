"""A work folder's runs, as the report reads them. Nothing here writes, or waits for a run."""

import contextlib
import dataclasses
import functools
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bigbird_jax.config import RunConfig
from bigbird_jax.config.fields import flatten
from bigbird_jax.config.systems import UPPER_BOUND, Traits, stored_traits
from bigbird_jax.metrics import redundancy, rouge
from bigbird_jax.report.events import CURVES, Log, read_log
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.study.run_folder import RunFolder, stored_runs

# The two factors: the arm at each mixer and graph.
DESIGN = {
    ("softmax", "dense"): "full",
    ("softmax", "random"): "bigbird",
    ("softmax", "bayes"): "bayes",
    ("aft", "dense"): "aft",
    ("aft", "random"): "aft_sparse",
    ("aft", "bayes"): "aft_bayes",
}
# What stands for predictions.jsonl in a copy without texts, and the keys that it lacks.
METRICS, TEXTS = "metrics.jsonl", ("reference", "prediction")
# What stands there for the TensorBoard log.
KEPT_CURVES = "curves.json"
COSTS = ("train_seconds", "compile_seconds", "peak_memory_bytes", "peak_device_memory_bytes")
OPTIONAL_NUMBERS = (
    *("hit_limit", "loss", "loss_tokens", "encode_seconds", "article_words", "article_tokens"),
    *("input_tokens", "output_tokens", "new_1grams", "new_2grams", "new_3grams"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One arm with one seed."""

    arm: str
    seed: int
    status: str
    """finished, failed or pending; or incomplete, if its scores are there without their papers."""
    request: dict[str, Any]
    result: dict[str, Any]
    settings: dict[str, Any]
    """Its config, under dotted names."""
    papers: list[dict[str, Any]]
    """Its predictions so far, by id, with word counts and repetition, and perhaps no `TEXTS`."""
    log: Log

    @property
    def name(self) -> str:
        """Its arm's name, wherever it is shown."""
        return self.arm + f" ({UPPER_BOUND})" * self.is_upper_bound

    @property
    def label(self) -> str:
        """Its name in messages."""
        return f"{self.arm}/seed_{self.seed}" + f" ({UPPER_BOUND})" * self.is_upper_bound

    @property
    def system(self) -> str:
        """What summarizes."""
        return str(self.settings.get("system"))

    @functools.cached_property
    def traits(self) -> Traits:
        """What its system is, and which settings it ignores."""
        return stored_traits(self.request)

    @property
    def has_model(self) -> bool:
        """Whether it has weights, as Lead-N and the other extractive rules do not."""
        return self.traits.has_model

    @property
    def is_upper_bound(self) -> bool:
        """Whether it saw the references."""
        return self.traits.is_upper_bound

    @property
    def environment(self) -> dict[str, Any]:
        """The versions and hardware of the process that finished it."""
        return self.result.get("environment") or {}


def read_runs(workdir: Path) -> list[Run]:
    """Every run that has been started: the six arms, other models, rules, upper bounds."""
    return sorted(map(_read_run, require_runs(workdir)), key=_place)


def require_runs(workdir: Path) -> list[RunFolder]:
    """The runs' folders. Raises `UserError` if this is no work folder."""
    if not workdir.is_dir():
        raise UserError(f"{workdir} is not a folder. Give the --workdir of a grid.")
    if not (folders := stored_runs(workdir)):
        raise UserError(
            f"{workdir} holds no runs (ARM/seed_N/run.json). Give the --workdir of a grid."
        )
    return folders


def _read_run(folder: RunFolder) -> Run:
    request, result = folder.read("run.json") or {}, folder.result()
    with _damage_in(folder.path / "run.json"):
        # A setting that an older version lacked had its default.
        settings = flatten(dataclasses.asdict(RunConfig())) | flatten(request["config"])
        request["inputs"] = dict(request["inputs"])
        _require_numbers(request, (), ("scored_in_training",))
        request["earlier_inputs"] = dict(request.get("earlier_inputs", {}))
    with _damage_in(folder.path / "result.json"):
        status = str(result["status"])
        _require_numbers(result, (), (*COSTS, "stolen_share", "hit_limit", "text_version"))
        for timing in result.get("length_trial") or ():
            _require_numbers(timing, ("input_tokens", "encode_seconds", "decode_seconds"))
            timing["id"] = str(timing["id"])
    papers = _read_papers(folder.path / "predictions.jsonl") or _read_papers(folder.path / METRICS)
    if status == "finished" and (not papers or len(papers) != result.get("num_examples")):
        status = "incomplete"
    log = _kept_log(folder) or read_log(folder.events)
    return Run(folder.arm, folder.seed, status, request, result, settings, papers, log)


def _kept_log(folder: RunFolder) -> Log | None:
    if (kept := folder.read(KEPT_CURVES)) is None:
        return None
    with _damage_in(folder.path / KEPT_CURVES):
        curves = {name: {int(step): float(x) for step, x in kept[name].items()} for name in CURVES}
    return Log(curves, None)


def _read_papers(path: Path) -> list[dict[str, Any]]:
    try:
        # A run may be writing the last line at this moment.
        whole = path.read_bytes().rpartition(b"\n")[0]
    except FileNotFoundError:
        return []
    papers = []
    for number, line in enumerate(whole.splitlines(), 1):
        with _damage_in(path, f" at line {number}"):
            papers.append(_paper(json.loads(line)))
    return sorted(papers, key=lambda paper: (paper["id"], paper["reference_digest"]))


def _paper(line: dict[str, Any]) -> dict[str, Any]:
    _require_numbers(line, ("seconds", *rouge.KINDS), OPTIONAL_NUMBERS)
    if "reference_digest" in line:
        _require_numbers(line, ("reference_words", "summary_words"))
        return line | {"id": str(line["id"])}
    return {
        **line,
        **{f"{x}_digest": zlib.crc32(line[x].encode(errors="replace")) for x in TEXTS},
        "id": str(line["id"]),
        "reference_words": len(line["reference"].split()),
        "summary_words": len(line["prediction"].split()),
        **redundancy.repetition(line["prediction"]),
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
        raise UserError(f"{path} is damaged{where} ({error!r}). Delete it to go on.") from error


def _place(run: Run) -> tuple[Any, ...]:
    six = list(DESIGN.values())
    rank = six.index(run.arm) if run.arm in six else len(six)
    # A sweep's points go in the order of their numbers: 64 before 128.
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", run.arm)
    name = [float(part) if i % 2 else part for i, part in enumerate(parts)]
    return run.is_upper_bound, not run.has_model, rank, name, run.arm, run.seed
