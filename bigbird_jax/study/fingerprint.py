"""Fingerprints of the code that a run's numbers come from: this library's, and the user's own."""

import ast
import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from bigbird_jax.config import RunConfig, plugins
from bigbird_jax.runtime import files

PACKAGE = Path(__file__).resolve().parents[1]
# No run uses these for its numbers. What a config file sets is compared as settings.
COMPUTE_NOTHING = (
    "cli.py",
    "bench",
    "configs",
    "experiments",
    "report",
    "selection",
)


def fingerprint(config: RunConfig) -> dict[str, str]:
    """A digest of each source file, by the file's name in the library, or its module's name."""
    code = sorted(path for suffix in ("py", "cc", "h") for path in PACKAGE.rglob(f"*.{suffix}"))
    library = (path.relative_to(PACKAGE) for path in code)
    sources = {
        f"bigbird_jax/{x}": PACKAGE / x for x in library if x.parts[0] not in COMPUTE_NOTHING
    }
    for name in plugins.users_own(config):
        _add_module(name.partition(":")[0], name.replace(":", ".").partition(".")[0], sources)
    return {name: files.digest(path) for name, path in sources.items()}


def _add_module(name: str, own_package: str, sources: dict[str, Path]) -> None:
    """The module, its parents, and all they import that is not someone else's installed package."""
    search: list[str] | None = None
    parts = name.split(".")
    for depth in range(1, len(parts) + 1):
        module = ".".join(parts[:depth])
        # Neither call runs any of the module's code.
        spec = importlib.machinery.PathFinder.find_spec(parts[depth - 1], search)
        if spec is None and depth == 1 and module and module not in sys.builtin_module_names:
            spec = importlib.util.find_spec(module)
        if spec is None:
            return
        if spec.has_location and spec.origin:
            path = Path(spec.origin).resolve()
            if path.is_relative_to(PACKAGE) or (parts[0] != own_package and _is_installed(path)):
                return
            if module not in sources:
                sources[module] = path
                package = module if path.stem == "__init__" else module.rpartition(".")[0]
                for imported in _imports(path, package):
                    _add_module(imported, own_package, sources)
        if not (search := list(spec.submodule_search_locations or [])):
            return


def _imports(path: Path, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, x.name])) for x in node.names)


def _is_installed(path: Path) -> bool:
    in_standard_library = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return in_standard_library or bool({"site-packages", "dist-packages"} & set(path.parts))
