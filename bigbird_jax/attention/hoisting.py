"""Takes the work that does not depend on a function's arguments out of the function."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Var


def hoisted(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """The same function of arguments shaped like `examples`, with that work done here and now.

    A selector summarises every key, and then scores the summaries against a token's query. XLA
    would repeat both for each token, and so read the whole paper in order to skip most of it.
    """
    traced, result = jax.make_jaxpr(function, return_shape=True)(*examples)
    program, varying = traced.jaxpr, set(traced.jaxpr.invars)
    once, each_call = [], []
    for equation in program.eqns:
        if varying.isdisjoint(_variables(equation.invars)):
            once.append(equation)
        else:
            each_call.append(equation)
            varying.update(equation.outvars)
    used = _variables([*(x for equation in each_call for x in equation.invars), *program.outvars])
    kept = [x for x in dict.fromkeys(used) if x not in varying]
    unnamed = program.debug_info.with_unknown_names()
    first = program.replace(invars=[], eqns=once, outvars=kept, debug_info=unnamed)
    rest = program.replace(
        constvars=[], invars=[*kept, *program.invars], eqns=each_call, debug_info=unnamed
    )
    values = jax.core.eval_jaxpr(first, traced.consts)

    def call(*arguments: Any) -> Any:
        results = jax.core.eval_jaxpr(rest, [], *values, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(result), results)

    return call


def _variables(atoms: Any) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var)]
