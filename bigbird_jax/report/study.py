"""One or more work folders, read and analysed."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from bigbird_jax.config.schema import ReportConfig
from bigbird_jax.report.arms import arms_by_sample, find_arm
from bigbird_jax.report.runs import read_runs
from bigbird_jax.report.sample import Sample
from bigbird_jax.report.wording import one_line
from bigbird_jax.runtime.errors import UserError, suggest
from bigbird_jax.runtime.records import read_record


class Study:
    """The runs, and each sample of papers that they scored. The plan is the first folder's."""

    def __init__(self, workdirs: Sequence[Path], baseline: str = "") -> None:
        workdirs = list({path.resolve(): path for path in workdirs}.values())
        self.title = ", ".join(path.resolve().name for path in workdirs)
        self.runs = read_runs(*workdirs)
        # The last command's results.json has the plan. Without that file, a run has it.
        stored = [
            run.request.get("shared", {}) for run in self.runs if run.folder.workdir == workdirs[0]
        ]
        self.unstarted: list[str] = []
        """The runs that a job array has yet to begin, and that so have no folder."""
        with contextlib.suppress(UserError, KeyError, TypeError):
            results = read_record(workdirs[0] / "results.json") or {}
            stored.insert(0, results["config"])
            self.unstarted = [
                f"{x['arm']}/seed_{x['seed']}" for x in results["runs"] if not x["config"]
            ]
        self.plan = ReportConfig(**next((x["report"] for x in stored if "report" in x), {}))
        samples = sorted(
            arms_by_sample(self.runs),
            key=lambda arms: min(workdirs.index(arm.first.folder.workdir) for arm in arms),
        )
        arms = [arm for each in samples for arm in each]
        if baseline and not find_arm(baseline, arms):
            hint = suggest(baseline, [arm.name for arm in arms]) if arms else "None has finished."
            raise UserError(f"--baseline {baseline} names no arm with a finished run. {hint}")
        self.plan = dataclasses.replace(self.plan, baseline=baseline or self.plan.baseline)
        self.samples = [Sample(each, self.plan) for each in samples]
        self.labels = {run: one_line(run.marked(run.arm)) for run in self.runs}
        """What each run's arm is called, finished or not."""
        self.labels |= {run: arm.label for arm in arms for run in arm.runs}
