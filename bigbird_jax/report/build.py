"""From a work folder to report.html, and to the tables and figures in report/."""

import base64
import collections
import contextlib
import errno
import json
from collections.abc import Sequence
from pathlib import Path

import jinja2

from bigbird_jax import __version__
from bigbird_jax.report import drawing, exports
from bigbird_jax.report.answers import answers
from bigbird_jax.report.arms import arms_by_sample
from bigbird_jax.report.caveats import caveats
from bigbird_jax.report.quality_tables import main_table
from bigbird_jax.report.record import sample_record
from bigbird_jax.report.runs import Run, read_runs, require_runs
from bigbird_jax.report.sections import Section, sections
from bigbird_jax.report.speed import timings
from bigbird_jax.report.trial import Trial
from bigbird_jax.runtime import files
from bigbird_jax.runtime.errors import UserError

FORMAT_VERSION = 1
PAGE, FOLDER, RECORD = "report.html", "report", "report.json"


def write_report(
    workdir: str | Path, output: str | Path | None = None, formats: Sequence[str] = ("pdf",)
) -> Path:
    """Writes report.html and report/ into `output`, by default the work folder. Returns the page.

    The runs may be unfinished. `formats` are those of the figures' files: pdf, png or svg.
    """
    if unknown := [kind for kind in formats if kind not in drawing.METADATA]:
        raise UserError(f"Figures cannot be saved as {unknown[0]!r}. Choose from: pdf, png, svg.")
    workdir = Path(workdir).expanduser()
    output = Path(output).expanduser() if output else workdir
    # A folder that is no work folder is refused before anything is made in it.
    require_runs(workdir)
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
        page, contents = _contents(workdir.resolve().name, read_runs(workdir), formats)
        outdated = _listed_files(output / FOLDER) - contents.keys()
        for name, content in contents.items():
            files.write_bytes(output / FOLDER / name, content)
        files.write_bytes(output / PAGE, page)
        for name in outdated:
            (output / FOLDER / name).unlink(missing_ok=True)
    return output / PAGE


def _contents(
    title: str, runs: Sequence[Run], formats: Sequence[str]
) -> tuple[bytes, dict[str, bytes]]:
    """The page, and the files beside it by name."""
    trials = {Trial(arms): timings(arms) for arms in arms_by_sample(runs)}
    contents = {"papers.csv": _encoded(exports.papers_csv(runs))}
    for part, (trial, timed) in enumerate(trials.items(), 1):
        table, stem = main_table(trial, timed), "table" + f"_sample{part}" * (part > 1)
        contents[f"{stem}.md"] = _encoded(exports.markdown(table))
        contents[f"{stem}.tex"] = _encoded(exports.latex(table))

    pictures = {}
    with drawing.styled():
        body = list(sections(runs, trials))
        for plot, stem in _stems(body).items():
            drawn = {kind: drawing.render(plot.figure, kind) for kind in {"svg", *formats}}
            contents |= {f"{stem}.{kind}": drawn[kind] for kind in formats}
            pictures[plot] = {"stem": stem, "svg": base64.b64encode(drawn["svg"]).decode()}

    notes = caveats(runs, trials)
    record = {
        "format_version": FORMAT_VERSION,
        "files": sorted(contents),
        "caveats": notes,
        "samples": [sample_record(*each) for each in trials.items()],
    }
    contents[RECORD] = _encoded(json.dumps(record, indent=2, allow_nan=False) + "\n")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("bigbird_jax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["kind"] = lambda value: type(value).__name__
    page = templates.get_template(PAGE).render(
        title=title,
        version=__version__,
        runs=runs,
        answers={trial: answers(trial, timed) for trial, timed in trials.items()},
        caveats=notes,
        sections=body,
        pictures=pictures,
    )
    return _encoded(page), contents


def _stems(body: Sequence[Section]) -> dict[drawing.Plot, str]:
    """Such as `seconds`; `seconds_sample2` for other papers; `seconds_2` for other hardware."""
    stems, seen = {}, collections.Counter[str]()
    for section in body:
        for plot in (block for block in section.blocks if isinstance(block, drawing.Plot)):
            stem = plot.name + f"_sample{section.part}" * (section.part > 1)
            seen[stem] += 1
            stems[plot] = stem + f"_{seen[stem]}" * (seen[stem] > 1)
    return stems


def _listed_files(folder: Path) -> set[str]:
    """What the last report wrote here. Only those files are ever removed."""
    try:
        listed = set(json.loads((folder / RECORD).read_bytes())["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return set()
    return listed & {path.name for path in folder.iterdir()}


def _encoded(text: str) -> bytes:
    # JSON can hold half of a surrogate pair, and UTF-8 cannot.
    return text.encode(errors="replace")
