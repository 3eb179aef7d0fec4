"""A run's fingerprint follows the code that it uses, and nothing else."""

from pathlib import Path

import pytest

from bigbird_jax.config import arm_config, build_config
from bigbird_jax.study.fingerprint import PACKAGE, fingerprint

CSRC = "attention/backends/native/csrc"
STUDY = build_config({})


@pytest.fixture
def counts(monkeypatch):
    """Whether an arm's fingerprint changes when a library file reads otherwise."""
    read = Path.read_bytes

    def change(arm, name, edit):
        config, path = arm_config(STUDY, arm), PACKAGE / name
        before, edited = fingerprint(config), edit(read(path))
        assert edited != read(path)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", lambda x: edited if x == path else read(x))
            return fingerprint(config) != before

    return change


@pytest.mark.parametrize(
    ("name", "users"),
    [
        ("metrics/rouge.py", "lead bigbird aft_bayes tdmca"),
        ("training/optimizer.py", "bigbird aft_bayes tdmca"),
        (f"{CSRC}/simd.h", "bigbird aft_bayes tdmca"),
        ("systems/transformer.py", "bigbird aft_bayes"),
        ("attention/selectors/bayes.py", "aft_bayes"),
        ("attention/selectors/gp.py", "aft_bayes"),
        ("attention/mixers/aft_blocks.py", "aft_bayes"),
        (f"{CSRC}/aft_forward.cc", "aft_bayes"),
        ("models/dmca.py", "tdmca"),
        ("models/bertsum.py", ""),
        ("data/formats/pdf.py", ""),
        ("report/build.py", ""),
    ],
)
def test_an_edit_counts_for_the_runs_that_use_the_file(counts, name, users):
    arms = "lead", "bigbird", "aft_bayes", "tdmca"
    assert [arm for arm in arms if counts(arm, name, lambda x: x + b"\nx = 1;")] == users.split()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("training/optimizer.py", b"\ndef ", b"\n# A remark.\n\ndef "),
        ("training/optimizer.py", b'    """', b'    """More. '),
        (f"{CSRC}/simd.h", b"\n#include", b'\n/* A "remark". */ // Another.\n#include'),
    ],
)
def test_comments_and_docstrings_do_not_count(counts, name, old, new):
    assert not counts("bigbird", name, lambda x: x.replace(old, new, 1))


@pytest.mark.parametrize(
    "code", ["from bigbird_jax.attention import BayesSelector", "SELECTOR = 'bayes'"]
)
def test_a_built_in_that_a_users_code_takes_counts(tmp_path, monkeypatch, code):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "taker.py").touch()
    config, used = arm_config(STUDY, "full@attention.graph=taker:pick"), []
    for text in ("", code):
        (tmp_path / "taker.py").write_text(text)
        used.append("bigbird_jax/attention/selectors/gp.py" in fingerprint(config))
    assert used == [False, True]
