"""`value_and_grad`: JAX's, with the loss scale of an optimizer state on the derivative."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._core import nnx
from optax_mp._core.dtypes import is_inexact
from optax_mp._core.trees import PyTree, by_path
from optax_mp._state import scaling
from optax_mp._state.reading import checked_state, loss_scale


def _refuse_float16(weights: PyTree) -> None:
    for path, leaf in by_path(weights).items():
        if getattr(leaf, "dtype", None) == jnp.float16:
            raise ValueError(
                f"The weight {path!r} is float16, but the optimizer has no loss scaler, so "
                "gradients below 3e-8 would become zero. Pass "
                "loss_scale=optax_mp.dynamic_loss_scale() to mixed_precision, or use bfloat16."
            )


def _floating_part(tree: PyTree) -> PyTree:
    """`tree` with None for what takes no gradient. In a model, a Python float is a setting."""
    equinox = sys.modules.get("equinox")
    is_model = equinox is not None and isinstance(tree, equinox.Module)
    if not is_model and all(isinstance(x, float) or is_inexact(x) for x in jax.tree.leaves(tree)):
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


def value_and_grad(
    fn: Callable, state: Any, *, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable:
    """`jax.value_and_grad`, with the loss scale of `state` on the derivative.

    The value is the true loss, and the gradients are what the optimizer's `update` expects. Without
    a scaler the scale is 1, so one train step serves every dtype. It raises if the optimizer is
    wired wrongly, if float16 weights have no scaler, or if `fn` scales the loss itself.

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
            loss, aux = result if has_aux else (result, None)
            return scaling.with_scaled_gradient(loss, scale), aux

        by: list[Any] = list(range(len(chosen)))
        differentiate: Callable = jax.value_and_grad
        if objects or any(map(nnx.is_mutable, parts)):
            flax = nnx.imported()
            trained = state.wrt if nnx.is_optimizer(state) else flax.Param
            by = [flax.DiffState(i, trained) if nnx.is_mutable(parts[i]) else i for i in by]
            differentiate = flax.value_and_grad
        run = differentiate(scaled, argnums=tuple(by), has_aux=True)
        (value, aux), grads = run(*parts, *(given[key] for key in objects))
        return (value, aux) if has_aux else value, grads[0] if isinstance(argnums, int) else grads

    return value_and_grad_fn
