"""`value_and_grad`: JAX's, with the loss scale of an optimizer state on the derivative."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._core import equinox, nnx
from optax_mp._core.dtypes import is_inexact
from optax_mp._core.trees import PyTree, by_path, is_pair
from optax_mp._core.warn import quietly
from optax_mp._programs import jaxprs
from optax_mp._programs.tracing import tracing
from optax_mp._state import scaling
from optax_mp._state.reading import checked_state, loss_scale

_NO_SCALER = (
    "but the optimizer has no loss scaler, so gradients below 3e-8 would become zero. Pass "
    "loss_scale=optax_mp.dynamic_loss_scale() to mixed_precision, or use bfloat16."
)


def _refuse_float16(weights: PyTree) -> None:
    for path, leaf in by_path(weights).items():
        if getattr(leaf, "dtype", None) == jnp.float16:
            raise ValueError(f"The weight {path!r} is float16, {_NO_SCALER}")


def _refuse_float16_matmuls(program: jaxprs.Program) -> None:
    for equation in jaxprs.equations(program):
        # In a derivative, a custom rule is one equation that may hide a matmul.
        is_matmul = jaxprs.name(equation) in (*jaxprs.MATMULS, "custom_lin")
        if is_matmul and any(jaxprs.dtype_of(x) == jnp.float16 for x in equation.invars):
            line = jaxprs.source_line(equation)
            raise ValueError(f"The matmul at {line} runs in float16, {_NO_SCALER}")
        for inner in jaxprs.inner_programs(equation):
            _refuse_float16_matmuls(inner)


def _of_trees(fn: Callable, trees: Sequence[PyTree], has_scaler: bool) -> tuple[Any, Any]:
    """`jax.value_and_grad` with `has_aux`, in its two halves, to look at the derivative between."""
    value, pull_back, aux = jax.vjp(fn, *trees, has_aux=True)
    if value.shape:
        raise TypeError(f"The loss must be a scalar, but has shape {value.shape}. Take its mean.")
    if not has_scaler:
        _refuse_float16_matmuls(jaxprs.linear_program(pull_back))
    return (value, aux), pull_back(jnp.ones_like(value))


def _of_objects(fn: Callable, args: Sequence[Any], count: int, state: Any, has_scaler: bool) -> Any:
    """The same by NNX, for the first `count` arguments. It hides the derivative's program."""
    if not has_scaler:
        # Outside `jit` a loss may branch on a value, and then can't be looked at.
        needs_values = jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError
        with (
            contextlib.suppress(*needs_values),
            quietly(),
            tracing(fn, tuple(args), {}, upcast=False) as traced,
        ):
            _refuse_float16_matmuls(traced.program)
    flax = nnx.imported()
    trained = state.wrt if nnx.is_optimizer(state) else flax.Param
    by = [flax.DiffState(i, trained) if nnx.is_mutable(args[i]) else i for i in range(count)]
    return flax.value_and_grad(fn, argnums=tuple(by), has_aux=True)(*args)


def _floating_part(tree: PyTree) -> PyTree:
    """`tree` with None for what takes no gradient. In a model, a Python float is a setting."""
    is_floating = all(isinstance(x, float) or is_inexact(x) for x in jax.tree.leaves(tree))
    if is_floating and not equinox.has_float_settings(tree):
        return tree
    part = jax.tree.map(lambda x: x if is_inexact(x) else None, tree)
    if not jax.tree.leaves(part):
        raise TypeError(
            f"value_and_grad got a {type(tree).__name__} with no floating-point array to "
            "differentiate by. Pass the weights first, or give their position as argnums."
        )
    return part


def _completed(part: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: y if x is None else x, part, tree, is_leaf=lambda x: x is None)


def _loss_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not is_pair(result):
        raise TypeError("has_aux is True, but the loss returns no pair. Return (value, aux).")
    loss, aux = result if has_aux else (result, None)
    if isinstance(loss, tuple | list | dict):
        raise TypeError(
            f"The loss must be a scalar, but is a {type(loss).__name__}. To return more beside it, "
            "return (value, aux), and pass has_aux=True."
        )
    return loss, aux


def value_and_grad(
    fn: Callable, state: Any, *, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable:
    """`jax.value_and_grad`, with the loss scale of `state` on the derivative.

    The value is the true loss, and the gradients are what the optimizer's `update` expects. Without
    a scaler the scale is 1, so one train step serves every dtype. It raises if the optimizer is
    wired wrongly, if float16 weights or matmuls have no scaler, or if `fn` scales the loss itself.

    Args:
        fn: The loss function. Its arguments may be trees, or NNX or Equinox models.
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.
        argnums: The position of the argument to differentiate by, or several.
        has_aux: Whether `fn` returns a pair of the loss and something else.

    Returns:
        A function with the arguments of `fn`, that returns its result and the gradients. A leaf
        that is no floating array gets None. An NNX model gets the gradients of the variables that
        the optimizer trains, and keeps the changes that `fn` makes to it.

    Examples:
        >>> state = omp.static_loss_scale(8.0).init(())
        >>> print(*omp.value_and_grad(lambda x: x * x, state)(3.0))
        9.0 48.0
    """
    scale = loss_scale(checked_state(state))
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(fn, updated=())
    def value_and_grad_fn(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise TypeError(
                f"argnums is {argnums}, but the call has {len(args)} positional arguments. Pass "
                "the weights by position."
            )
        chosen = [position % len(args) for position in positions]
        parts = [x if nnx.is_mutable(x) else _floating_part(x) for x in (args[i] for i in chosen)]
        if scale is None:
            for part in parts:
                _refuse_float16(part)
        # NNX must see each object that may change. All else is closed over, and so may be anything.
        keys = [*range(len(args)), *kwargs]
        given = dict(zip(keys, (*args, *kwargs.values())))
        objects = [key for key in keys if key not in chosen and nnx.holds_mutable(given[key])]

        def scaled(*passed: Any) -> Any:
            now = given | dict(zip([*chosen, *objects], passed))
            for position, part in zip(chosen, parts):
                if part is not given[position]:
                    now[position] = _completed(now[position], given[position])
            with scaling.is_scaled_outside(True):
                result = fn(*(now[i] for i in range(len(args))), **{k: now[k] for k in kwargs})
            loss, aux = _loss_and_aux(result, has_aux)
            return scaling.with_scaled_gradient(loss, scale), aux

        if objects or any(map(nnx.is_mutable, parts)):
            passed = [*parts, *(given[key] for key in objects)]
            (value, aux), grads = _of_objects(scaled, passed, len(parts), state, scale is not None)
        else:
            (value, aux), grads = _of_trees(scaled, parts, scale is not None)
        return (value, aux) if has_aux else value, grads[0] if isinstance(argnums, int) else grads

    return value_and_grad_fn
