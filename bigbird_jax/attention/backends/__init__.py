"""Back ends: who computes attention, once each row's blocks are listed.

To add one, put a module or a package in this folder, with a subclass of `portable.Portable` and
an instance of it in a tuple named `BACKENDS`. Of those that support a call, the one of highest
`priority` takes it.
"""

import functools
import importlib
import pkgutil

from bigbird_jax.attention.backends.portable import PORTABLE, Call, Portable


def choose(call: Call) -> Portable:
    """The best back end for this call on the default device."""
    return next((backend for backend in _installed() if backend.supports(call)), PORTABLE)


@functools.cache
def _installed() -> list[Portable]:
    modules = (
        importlib.import_module(f"{__name__}.{x.name}") for x in pkgutil.iter_modules(__path__)
    )
    found = [backend for module in modules for backend in getattr(module, "BACKENDS", ())]
    return sorted(found, key=lambda backend: -backend.priority)
