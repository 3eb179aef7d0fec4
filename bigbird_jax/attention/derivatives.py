"""Gives a fast kernel every derivative that JAX can ask for.

A kernel has a forward and a backward pass, and a *plain* twin that computes the same in ordinary
JAX. Reverse mode runs the kernel's backward pass. Forward mode and higher orders differentiate the
twin. `jax.custom_vjp` would forbid those, so the kernel's derivative is a linear primitive:
evaluated, it is the twin's JVP, and transposed, it is the backward pass.

Everywhere here, `inputs` is a tree of the arrays that have gradients, and `constants` of the rest.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")
# (inputs, constants) -> outputs
Function = Callable[[Any, Any], Any]


class Kernel(NamedTuple):
    """One function, in its fast and its plain form."""

    forward: Callable[[Any, Any, bool], tuple[Any, Any]]
    """(inputs, constants, whether a backward pass may follow) -> outputs, and what that needs."""
    backward: Callable[[Any, Any, Any, Any], Any]
    """(inputs, constants, what `forward` saved, the outputs' gradients) -> the inputs' ones."""
    plain: Function

    def __call__(self, inputs: Any, constants: Any = None) -> Any:
        return _run(self, False, *vary_alike((inputs, constants)))[0]


def with_derivatives_of(plain: Function, fast: Function) -> Function:
    """`fast`, which has no derivative. Wherever one is asked for, `plain` runs in its place."""
    function = jax.custom_jvp(fast)

    @function.defjvp
    def _(arguments: tuple[Any, Any], tangents: tuple[Any, Any]) -> Any:
        inputs, constants = arguments
        return jax.jvp(lambda x: plain(x, constants), (inputs,), (tangents[0],))

    return function


@jax.custom_jvp
def known_value(value: Array, twin: Array) -> Array:
    """`value`, with the derivative of `twin`, which equals it and so is never computed."""
    return value


@known_value.defjvp
def _known_value_jvp(inputs: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    return known_value(*inputs), tangents[1]


def vary_alike(tree: T, *others: Any) -> T:
    """Inside `shard_map`, marks each array as varying over every axis that any of them does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    zeros = (jnp.zeros_like(x, bool, shape=()) for x in jax.tree.leaves((tree, others)))
    zero = functools.reduce(jnp.logical_or, zeros)
    return jax.tree.map(lambda x: x + zero, tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run(kernel: Kernel, saving: bool, inputs: Any, constants: Any) -> tuple[Any, Any]:
    outputs, saved = kernel.forward(inputs, constants, saving)
    return outputs, saved if saving else None


@_run.defjvp
def _run_jvp(kernel: Kernel, saving: bool, arguments: Any, tangents: Any) -> Any:
    outputs, saved = _run(kernel, True, *arguments)
    fixed, fixed_tree = jax.tree.flatten((*arguments, saved))
    d_inputs, inputs_tree = jax.tree.flatten(vary_alike(tangents[0], fixed))
    results, outputs_tree = jax.tree.flatten(outputs)

    def tangent(fixed: Sequence[Array], d_inputs: Sequence[Array]) -> list[Array]:
        inputs, constants, _ = jax.tree.unflatten(fixed_tree, fixed)
        d_tree = jax.tree.unflatten(inputs_tree, d_inputs)
        _, d_outputs = jax.jvp(lambda x: kernel.plain(x, constants), (inputs,), (d_tree,))
        return jax.tree.leaves(d_outputs)

    def plain_backward(variables: Any, rest: Any) -> Any:
        (inputs, d_outputs), (constants, _) = variables, rest
        _, pull_back = jax.vjp(lambda x: kernel.plain(x, constants), inputs)
        return pull_back(d_outputs)[0]

    def fast_backward(variables: Any, rest: Any) -> Any:
        (inputs, d_outputs), (constants, saved) = variables, rest
        return kernel.backward(inputs, constants, saved, d_outputs)

    def transposed(fixed: Sequence[Array], d_outputs: Sequence[Array]) -> list[Array]:
        inputs, constants, saved = jax.tree.unflatten(fixed_tree, fixed)
        variables = inputs, vary_alike(jax.tree.unflatten(outputs_tree, d_outputs), fixed)
        backward = with_derivatives_of(plain_backward, fast_backward)
        return jax.tree.leaves(backward(variables, (constants, saved)))

    shapes = tuple((x.shape, x.dtype) for x in results)
    linear = _Linear(tangent, transposed, len(fixed), shapes)
    d_outputs = jax.tree.unflatten(outputs_tree, _tangent_p.bind(*fixed, *d_inputs, linear=linear))
    saved = saved if saving else None
    return (outputs, saved), (d_outputs, jax.tree.map(jnp.zeros_like, saved))


class _Linear(NamedTuple):
    """A linear map and its transpose. Each takes a list of fixed arrays, and the list to map."""

    tangent: Callable[[Sequence[Array], Sequence[Array]], list[Array]]
    transposed: Callable[[Sequence[Array], Sequence[Array]], list[Array]]
    num_fixed: int
    shapes: tuple[tuple[tuple[int, ...], Any], ...]
    """The shape and the type of each of `tangent`'s results."""


def _evaluate(*arrays: Array, linear: _Linear) -> list[Array]:
    return linear.tangent(arrays[: linear.num_fixed], arrays[linear.num_fixed :])


def _result_types(first: Any, *others: Any, linear: _Linear) -> list[Any]:
    """They vary over the same mesh axes as the first input."""
    unsharded = first.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        first.update(
            shape=shape, dtype=dtype, sharding=first.sharding if shape == first.shape else unsharded
        )
        for shape, dtype in linear.shapes
    ]


def _transpose(d_outputs: Sequence[Any], *arrays: Any, linear: _Linear) -> list[Array | None]:
    fixed, asked = arrays[: linear.num_fixed], arrays[linear.num_fixed :]
    gradients = linear.transposed(fixed, [ad.instantiate_zeros(x) for x in d_outputs])
    pairs = zip(gradients, asked, strict=True)
    return [None] * len(fixed) + [x if ad.is_undefined_primal(y) else None for x, y in pairs]


def _batch(
    arrays: Sequence[Array], axes: Sequence[int | None], linear: _Linear
) -> tuple[list[Array], list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    shapes = tuple(((size, *shape), dtype) for shape, dtype in linear.shapes)
    tangent, transposed = jax.vmap(linear.tangent), jax.vmap(linear.transposed)
    batched = _Linear(tangent, transposed, linear.num_fixed, shapes)
    stacked = (batching.bdim_at_front(x, axis, size) for x, axis in pairs)
    return _tangent_p.bind(*stacked, linear=batched), [0] * len(shapes)


def _second_order(arrays: Sequence[Array], tangents: Sequence[Any], linear: _Linear) -> Any:
    evaluate = functools.partial(_evaluate, linear=linear)
    return jax.jvp(evaluate, tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


_tangent_p = Primitive("kernel_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_evaluate)
_tangent_p.def_abstract_eval(_result_types)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_transposes[_tangent_p] = _transpose
ad.primitive_jvps[_tangent_p] = _second_order
batching.primitive_batchers[_tangent_p] = _batch
