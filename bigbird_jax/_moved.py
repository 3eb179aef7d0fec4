"""Modules that have moved still import under the names that a release gave them."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "attention.aft_blocks": "attention.mixers.aft_blocks",
    "attention.bayes": "attention.selectors.bayes",
    "attention.cudnn": "attention.backends.cudnn",
    "attention.dense": "attention.mixers.aft_dense",
    "attention.gp": "attention.selectors.gp",
    "attention.kernel": "attention.mixers.softmax_kernel",
    "attention.priors": "attention.mixers.priors",
    "attention.published": "attention.selectors.published",
    "attention.remainder": "attention.mixers.remainder",
    "attention.surrogate": "attention.selectors.surrogate",
    "errors": "runtime.errors",
    "files": "runtime.files",
    "hosts": "runtime.hosts",
    "interrupts": "runtime.interrupts",
    "monitor": "runtime.monitor",
    "report.metrics": "report.keeping",
    "steal": "runtime.steal",
    "study.multihost": "study.grid",
    "summarizer": "systems.summarizer",
    "systems.lead": "systems.extractive",
    "systems.predictor": "systems.card",
    "systems.rival": "systems.model",
    "text.redundancy": "metrics.redundancy",
    "text.rouge": "metrics.rouge",
    "timing": "runtime.timing",
}
_HOMES = {f"bigbird_jax.{old}": f"bigbird_jax.{new}" for old, new in MOVED.items()}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that answers an old name with the very module that has the new one."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in _HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_HOMES[module.__name__])
