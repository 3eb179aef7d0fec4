"""Every function, class, argument, flag, field and arm of the last release still works."""

import functools
import json
import pkgutil
from pathlib import Path

import pytest

from tests.released_interface import interface

RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_text())
today = functools.cache(interface)


def test_every_released_call_is_still_a_valid_call():
    for name, before in RELEASED["callables"].items():
        now = today()["callables"][name]
        positional = [x.rstrip("=") for x in before if not x.startswith("*")]
        assert [x.rstrip("=") for x in now[: len(positional)]] == positional, name
        assert {x.strip("*=") for x in before} <= {x.strip("*=") for x in now}, name
        required, required_before = (
            {x.strip("*") for x in given if not x.endswith("=")} for given in (now, before)
        )
        assert required <= required_before, name


def test_every_released_flag_field_and_arm_is_still_there():
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(today()["flags"][command]), command
    assert {name: today()["fields"][name] for name in RELEASED["fields"]} == RELEASED["fields"]
    assert set(RELEASED["arms"]) <= set(today()["arms"])


@pytest.mark.parametrize(
    "name",
    [
        *("errors:UserError", "files:write_text", "hosts:Hosts", "interrupts", "monitor:Monitor"),
        *("steal", "summarizer:Summarizer", "summarizer:SummarizerWarning"),
        *("summarizer:Result", "systems.lead:Lead", "systems.predictor:ModelCard"),
        *("systems.rival:Rival", "text.redundancy", "text.rouge", "timing:Clock"),
        *("config.arms:TRANSFORMER_2017", "models.spec:Spec", "cli:main"),
    ],
)
def test_modules_that_moved_still_import(name):
    assert pkgutil.resolve_name(f"bigbird_jax.{name}")
