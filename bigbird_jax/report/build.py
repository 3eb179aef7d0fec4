"""From work folders to report.html, and to the tables, figures and numbers in report/."""

import base64
import collections
import contextlib
import dataclasses
import errno
import json
import math
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from bigbird_jax import __version__
from bigbird_jax.report import caveats, drawing, exports, figures, ranking, tables, time_figures
from bigbird_jax.report.arms import Arm
from bigbird_jax.report.runs import require_runs
from bigbird_jax.report.sample import Metric, Sample
from bigbird_jax.report.sparsity import attention_work
from bigbird_jax.report.speed import LINEAR_WITHIN, Timing
from bigbird_jax.report.study import Study
from bigbird_jax.report.wording import number, printable
from bigbird_jax.runtime import files
from bigbird_jax.runtime.errors import UserError

FORMAT_VERSION = 1
PAGE, FOLDER, RECORD = "report.html", "report", "report.json"


def write_report(
    workdir: str | Path | Sequence[str | Path],
    output: str | Path | None = None,
    formats: Sequence[str] = ("pdf",),
    baseline: str = "",
) -> Path:
    """Writes report.html and report/ into `output`, or the first work folder. Returns the page.

    The runs may be unfinished. `formats` are those of the figures' files: pdf, png or svg.
    `baseline` takes the place of the config's `report.baseline`.
    """
    if unknown := [kind for kind in formats if kind not in drawing.METADATA]:
        raise UserError(f"Figures cannot be saved as {unknown[0]!r}. Choose from: pdf, png, svg.")
    given = [workdir] if isinstance(workdir, str | Path) else workdir
    workdirs = [Path(path).expanduser() for path in given]
    output = Path(output).expanduser() if output else workdirs[0]
    # A folder that is no work folder is refused before anything is made in it.
    for path in workdirs:
        require_runs(path)
    with contextlib.ExitStack() as stack:
        try:
            (output / FOLDER).mkdir(parents=True, exist_ok=True)
            # Read under the lock too, so that a slower process cannot write an older view.
            stack.enter_context(files.locked(output / FOLDER / ".lock", wait=True))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise UserError(
                f"Cannot write the report into {output} ({error.filename}: {error.strerror}). "
                "Choose another folder with --output."
            ) from error
        page, contents = _contents(Study(workdirs, baseline), formats)
        outdated = _listed_files(output / FOLDER) - contents.keys()
        for name, content in contents.items():
            files.write_bytes(output / FOLDER / name, content)
        files.write_bytes(output / PAGE, page.encode())
        for name in outdated:
            (output / FOLDER / name).unlink(missing_ok=True)
    return output / PAGE


def sample_record(sample: Sample) -> dict[str, Any]:
    """All that is known of one sample of papers, at full precision, as report.json holds it."""
    record = {
        "split": sample.split,
        "papers": sample.num_papers,
        "seeds": {arm: [run.seed for run in arm.runs] for arm in sample.arms},
        "answers": [
            {"question": "Which arm is best?", "short": ranking.headline(sample), "details": []}
        ],
        "ranking": sample.arms,
        "primary_metric": sample.primary,
        "baseline": sample.baseline,
        "planned": [
            {"arm": arm, "minus": other, "effect": sample.difference(arm, other, sample.primary)}
            for arm, other in sample.planned
        ],
        "means": sample.means,
        "against": {arm: sample.against(arm) for arm in sample.baselines},
        "factors": sample.factors(),
        "attention": {arm: attention_work(arm)._asdict() for arm in sample.arms},
        "redundancy": tables.redundancy(sample),
        "timings": [
            {
                "hardware": timing.hardware,
                "quick_compile": (is_quick := timing.arms[0].first.settings["quick_compile"]),
                "busy_host": bool(timing.flaw) and not is_quick,
                "attention_paths": {arm: arm.paths for arm in timing.arms},
                "seconds": {arm: timing.moments(arm) for arm in timing.arms},
                "baseline": timing.baseline,
                "log_ratios": timing.log_ratios,
                "growth": timing.growth,
            }
            for timing in sample.timings
        ],
    }
    return _plain(record)


def _plain(value: Any) -> Any:
    """As strict JSON holds it: an arm or a metric is its name, and an infinite margin is null."""
    if isinstance(value, Arm | Metric):
        return value.name
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {_plain(key): _plain(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _contents(study: Study, formats: Sequence[str]) -> tuple[str, dict[str, bytes]]:
    """The page, and the files beside it by name."""
    seen = collections.Counter[str]()

    def free_stem(name: str, sample: int) -> str:
        """Such as `seconds`; `seconds_sample2` for other papers; `seconds_2` for other hardware."""
        stem = name if sample == 1 else f"{name}_sample{sample}"
        seen[stem] += 1
        return stem if seen[stem] == 1 else f"{stem}_{seen[stem]}"

    def save_figure(name: str, figure: Figure, sample: int, timing: Timing | None) -> tuple:
        """A figure travels without its page, so one of times carries its machine and warnings."""
        stem = free_stem(urllib.parse.quote(name, safe=""), sample)
        stamp = " ".join([f"On {timing.hardware}.", *caveats.of_timing(timing)]) if timing else ""
        drawn, inches = drawing.render(figure, {"svg", *formats}, printable(stamp))
        contents.update({f"{stem}.{kind}": drawn[kind] for kind in formats})
        return stem, inches, base64.b64encode(drawn["svg"]).decode()

    contents = {"papers.csv": exports.papers_csv(study.runs).encode()}
    for place, table in enumerate(map(ranking.ranked_table, study.samples), 1):
        stem = free_stem("table", place)
        contents[f"{stem}.md"] = exports.markdown(*table).encode()
        contents[f"{stem}.tex"] = exports.latex(*table).encode()
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("bigbird_jax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    modules = caveats, exports, figures, ranking, tables, time_figures
    templates.globals |= {module.__name__.rpartition(".")[2]: module for module in modules}
    templates.globals |= {"save_figure": save_figure, "looks": drawing.new_looks()}
    templates.globals |= {"decimals": number, "LINEAR_WITHIN": LINEAR_WITHIN}
    with drawing.styled():
        page = templates.get_template(PAGE).render(study=study, version=__version__)
    record = {
        "format_version": FORMAT_VERSION,
        "files": sorted(contents),
        "caveats": caveats.caveats(study),
        "samples": list(map(sample_record, study.samples)),
    }
    contents[RECORD] = (json.dumps(record, indent=2, allow_nan=False) + "\n").encode()
    return printable(page), contents


def _listed_files(folder: Path) -> set[str]:
    """What the last report wrote here. Only those files are ever removed."""
    try:
        listed = set(json.loads((folder / RECORD).read_bytes())["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return set()
    return listed & {path.name for path in folder.iterdir()}
