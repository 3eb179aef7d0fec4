"""Lists what a release offers to programs. Run in a release's checkout, it prints the list."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pkgutil
import re

MODULES = ("bigbird_jax", "bigbird_jax.attention", "bigbird_jax.config")
# What the docs name besides those modules' exports.
NAMED = (
    *(f"bigbird_jax.attention.reference:{x}" for x in ("block_graph", "connections", "aft")),
    *(f"bigbird_jax.attention.reference:{x}" for x in ("softmax", "bias_matrix")),
    "bigbird_jax.data.sources:open_source",
    "bigbird_jax.report.build:write_report",
)
COMMANDS = ("grid", "summarize", "report", "selectors", "inspect_data")
BENCHMARKS = ("attention", "model", "scaling")


def parameters(function):
    """Each parameter in order: its name, with * if it is keyword-only and = if it is optional."""
    return [
        f"{'*' if x.kind >= x.KEYWORD_ONLY else ''}{x.name}{'' if x.default is x.empty else '='}"
        for x in inspect.signature(function).parameters.values()
    ]


def callables():
    names = [f"{m}:{name}" for m in MODULES for name in importlib.import_module(m).__all__]
    found = {}
    for name in (*names, *NAMED):
        value = pkgutil.resolve_name(name)
        found[name] = parameters(value) if callable(value) else []
        for member, x in inspect.getmembers(value) if inspect.isclass(value) else ():
            if not member.startswith("_") and not hasattr(tuple, member):
                found[f"{name}.{member}"] = parameters(x) if inspect.isfunction(x) else []
    return found


def flags(command, *before):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        importlib.import_module(f"experiments.{command}").main([*before, "--help"])
    return sorted(set(re.findall(r"(?m)(?:^  |, )(--[a-z][a-z-]*)(?![.\w])", text.getvalue())))


def interface():
    from bigbird_jax.config import ARMS, StudyConfig
    from bigbird_jax.config.fields import flatten

    return {
        "callables": callables(),
        "flags": {command: flags(command) for command in COMMANDS}
        | {f"bench {name}": flags("bench", name) for name in BENCHMARKS},
        "fields": json.loads(json.dumps(flatten(dataclasses.asdict(StudyConfig())))),
        "arms": list(ARMS),
    }


if __name__ == "__main__":
    for_each_kind = [f'"{kind}": {json.dumps(x)}' for kind, x in interface().items()]
    print("{\n" + ",\n".join(for_each_kind).replace('], "', '],\n  "') + "\n}")
