"""One run, broken off again and again, ends exactly as an unbroken one does."""

import json
import signal
import subprocess

import pytest

from bigbird_jax.study.run_folder import RunFolder
from tests.study.cases import ROOT, command, predictions_of, rows_of, run, untimed, write_corpus

pytestmark = pytest.mark.slow
ARM = "full@attention.graph=tests.study.saboteur:pick"


def progress(folder):
    paths = (path for path in folder.path.glob("checkpoints/*") if path.name.isdigit())
    return {int(p.name): json.loads((p / "progress/metadata").read_text()) for p in paths}


def test_a_run_survives_every_kind_of_interruption_bit_for_bit(tmp_path):
    write_corpus(tmp_path / "corpus")
    unbroken, broken = RunFolder(tmp_path / "a", "bigbird", 0), RunFolder(tmp_path / "b", ARM, 0)
    assert run(unbroken.workdir, "bigbird").returncode == 0

    killed, seconds = -signal.SIGKILL, [0.0]
    for point, steps, status, saved in [
        ("rename .tokens.partial", 30, killed, []),
        ("SIGINT 3", 30, 130, [3]),
        ("SIGTERM 6", 30, 143, [3, 6]),
        ("SIGKILL 13", 30, killed, [6, 10]),
        ("rename 30.orbax", 30, killed, [10, 20]),
        # The steps are raised here, which Noam's schedule allows.
        ("decoding", 40, killed, [30, 40]),
        ("rename .result.json", 40, killed, [30, 40]),
    ]:
        process = run(
            broken.workdir, ARM, f"--config.train.steps={steps}", variables={"BREAK_AT": point}
        )
        assert (process.returncode, sorted(progress(broken))) == (status, saved), process.stderr
        assert "Traceback" not in process.stderr
        seconds += [progress(broken)[step]["costs"]["train_seconds"] for step in saved[-1:]]
    first_line = predictions_of(broken.workdir, ARM)[0]
    assert run(broken.workdir, ARM).returncode == 0

    assert progress(broken)[40]["checksum"] == progress(unbroken)[40]["checksum"]
    predictions = predictions_of(broken.workdir, ARM)
    assert untimed(predictions) == untimed(predictions_of(unbroken.workdir, "bigbird"))
    assert predictions[0] == first_line
    assert not list(broken.workdir.rglob("*.partial"))
    assert seconds[:-1] == sorted(set(seconds))
    assert rows_of(broken.workdir)[ARM]["train_seconds"] == seconds[-1]


@pytest.mark.thorough
def test_a_run_that_another_process_holds_is_waited_for_and_not_touched(tmp_path):
    write_corpus(tmp_path / "corpus")
    held = RunFolder(tmp_path / "work", "lead", 0)
    line = command(held.workdir, "lead", "--config.seeds=0,1")
    with held.lock(wait=False):
        process = subprocess.Popen(line, cwd=ROOT, stderr=subprocess.PIPE, text=True)
        said = next(line for line in process.stderr if "[1/2]" in line)
        next(line for line in process.stderr if "[2/2]" in line)
        assert [path.name for path in held.path.iterdir()] == [".lock"]
    process.communicate()
    assert "another process has it" in said
    assert process.returncode == 0
    assert held.is_finished()
