import functools
import sys
import tarfile
from pathlib import Path

import pytest

from bigbird_jax import cli
from bigbird_jax.config.loading import run_config
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.study import environment, processes, worker
from bigbird_jax.study.run_folder import RunFolder
from experiments import grid as grid_command


class Grid:
    """The grid command in this process, which spares each run the seconds of its imports."""

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys
        self.made = []
        """The arms for which the last command started a worker."""
        monkeypatch.setattr(processes, "run_module", self._work)
        monkeypatch.setattr(processes, "probe_environment", functools.cache(environment.describe))

    def __call__(self, *arguments, workdir="work", status=0):
        """What it wrote to standard error."""
        self.made.clear()
        line = ["grid", "--config=tiny.py", f"--workdir={workdir}", "--no-report", *arguments]
        self._monkeypatch.setattr(sys, "argv", line)
        with pytest.raises(SystemExit) as stop:
            cli.run_command(grid_command.main)
        errors = self._capsys.readouterr().err
        assert stop.value.code == status, errors
        assert errors.count("error: ") == (status == 2)
        return errors

    def _work(self, module, order, locks=()):
        folder = RunFolder(Path(order["folder"][0]), *order["folder"][1:])
        self.made.append(folder.arm)
        worker.execute(folder, run_config(order["config"]), Corpus(Path(order["corpus"])))
        return 0


@pytest.fixture
def grid(tmp_path, monkeypatch, capsys):
    """In a folder with tiny.py, corpus/, and the work/ that commit a09e8cc made of them."""
    with tarfile.open(Path(__file__).with_name("released.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Grid(monkeypatch, capsys)
