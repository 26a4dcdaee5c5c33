"""Checks of arguments and trees, with errors that name the cause and the remedy."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core.dtypes import is_inexact, is_low_precision, is_traced, upcast
from optax_mp._core.trees import PyTree, by_path

Number = jax.typing.ArrayLike
Keep = str | Sequence[str] | Callable[[str], bool] | None

OTHER_TREE = (
    "Call init with these parameters, or move a run to changed parameters with optax_mp.carry_over."
)


def number(name: str, value: Any, accept: Callable[[float], bool], wanted: str) -> Any:
    """Checks a scalar hyperparameter, which must have 32 bits or more.

    A tracer's value can't be checked.
    """
    if not isinstance(value, (int, float, np.number, np.ndarray, jax.Array)) or np.ndim(value):
        hint = " To schedule it, use optax.inject_hyperparams." if callable(value) else ""
        raise TypeError(f"{name} must be a number, but got {value!r}.{hint}")
    if not is_traced(value) and not accept(float(value)):
        raise ValueError(f"{name} must be {wanted}, but got {value}.")
    if not isinstance(value, jax.Array):
        return float(value)
    return upcast(value) if is_inexact(value) else value.astype(jnp.float32)


def non_negative(name: str, value: Any) -> Any:
    return number(name, value, lambda x: x >= 0, "zero or positive")


def finite_non_negative(name: str, value: Any) -> Any:
    return number(name, value, lambda x: 0 <= x < math.inf, "finite and not negative")


def rate(name: str, value: Any) -> Any:
    """A non-negative number, or a schedule."""
    return value if callable(value) else finite_non_negative(name, value)


def full_precision(name: str, value: Any) -> Any:
    """Refuses a value that 16 bits have already spoilt: 0.999 is 1 in bfloat16."""
    if is_inexact(value) and is_low_precision(value):
        raise ValueError(
            f"{name} arrived as {value.dtype}, which is too coarse for it. "
            "optax.inject_hyperparams casts hyperparameters to the dtype of the parameters: put "
            "it inside mixed_precision, or pass it hyperparam_dtype=jnp.float32."
        )
    return value


def epsilon(name: str, value: Any) -> Any:
    return non_negative(name, full_precision(name, value))


def decay_rate(name: str, value: Any) -> Any:
    return number(name, full_precision(name, value), lambda x: 0 <= x < 1, "in [0, 1)")


def count(name: str, value: Any) -> Any:
    """A positive number of steps. It may be traced."""
    number(name, value, lambda x: 1 <= x < 2**31 and x.is_integer(), "a whole number from 1 up")
    return value.astype(jnp.int32) if isinstance(value, jax.Array) else int(value)


def static(name: str, value: Any, default: int) -> Any:
    """A number that fixes the structure of the program. None stands for `default`."""
    if is_traced(value):
        raise TypeError(
            f"{name} fixes the structure of the program, so it can't be traced. With "
            f"optax.inject_hyperparams, pass static_args=({name!r},)."
        )
    if value is None:
        return default
    return value.item() if isinstance(value, jax.Array) and not value.ndim else value


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {listed}, but got {value!r}.")
    return value


def float_dtype(name: str, value: Any) -> np.dtype:
    try:
        if value is not None and jnp.issubdtype(dtype := jnp.dtype(value), jnp.floating):
            return dtype
    except TypeError:
        pass
    raise TypeError(f"{name} must be a floating dtype, such as jnp.bfloat16, but got {value!r}.")


def transformation(name: str, value: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"{name} must be a gradient transformation, but got {value!r}. Call the factory "
            "first: optax_mp.adamw(1e-3), not optax_mp.adamw."
        )
    return optax.with_extra_args_support(value)


def required_params(who: str, params: PyTree) -> PyTree:
    if params is None:
        raise ValueError(f"{who} needs the parameters: call update(grads, state, params).")
    return params


def has_masters(who: str, params: PyTree) -> None:
    """Refuses to step 16-bit weights. Inside a master wrapper an optimizer sees none."""
    for path, leaf in by_path(params).items():
        if is_inexact(leaf) and leaf.size and is_low_precision(leaf):
            raise ValueError(
                f"The weight {path!r} is {leaf.dtype}, and {who} has no master for it, so small "
                "updates would be rounded away. Wrap the whole optimizer in "
                "optax_mp.mixed_precision, whose master='stochastic' takes no more memory."
            )


def state_type(who: str, state: Any, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(
            f"{who} expected its own state, a {kind.__name__}, but got a {type(state).__name__}. "
            "Pass what this optimizer's init returned, as in update(grads, state, params)."
        )


def not_downcast(path: str, array: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Refuses an array of a state that was cast to 16 bits, where init makes it `dtype`."""
    if is_inexact(array) and array.dtype.itemsize < min(np.dtype(dtype).itemsize, 4):
        raise ValueError(
            f"The state's {path!r} is {array.dtype}, but init makes it {np.dtype(dtype)}, and in "
            "16 bits it would stop moving. Save a state in its own dtypes. To go on from this one: "
            "optax.tree.cast_like(state, tx.init(params))."
        )
    return array


def same_leaves(
    name: str, leaves: Mapping[str, Any], other_name: str, others: Mapping[str, Any], remedy: str
) -> None:
    """Raises unless the two have the same paths and shapes."""
    for path in (*leaves, *others):
        if path not in others or path not in leaves:
            has, lacks = (name, other_name) if path in leaves else (other_name, name)
            raise ValueError(f"The leaf {path!r} is in {has} but not in {lacks}. {remedy}")
        if leaves[path].shape != others[path].shape:
            raise ValueError(
                f"The leaf {path!r} has shape {leaves[path].shape} in {name} but "
                f"{others[path].shape} in {other_name}. {remedy}"
            )


def gradients_fit(grads: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    remedy = "Pass one gradient for each floating parameter, in its shape."
    same_leaves("the gradients", grads, "the parameters", weights, remedy)


def _expression(name: str, pattern: Any) -> re.Pattern:
    try:
        expression = re.compile(pattern)
        expression.search("")  # a pattern of bytes compiles, but can't search a path
    except (re.error, TypeError) as error:
        raise ValueError(
            f"{name} has {pattern!r}, which is no regular expression: {error}. Write '.*' for "
            "any text, and re.escape(name) for a name with special characters."
        ) from None
    return expression


def expressions(name: str, patterns: Any) -> list[re.Pattern]:
    """The compiled patterns of an argument that is None, one pattern or several."""
    if patterns is None:
        return []
    is_one = isinstance(patterns, (str, bytes)) or not isinstance(patterns, Iterable)
    return [_expression(name, pattern) for pattern in ([patterns] if is_one else patterns)]


def matches(name: str, pattern: Any, paths: Collection[str]) -> list[str]:
    """The paths in which `pattern` is found. Matching none of them is taken for a typo."""
    found = list(filter(_expression(name, pattern).search, paths))
    if paths and not found:
        raise ValueError(
            f"{name} has the pattern {pattern!r}, which matches no leaf. Correct or remove it; "
            f"the paths look like {list(paths)[:3]}."
        )
    return found


def kept_paths(keep: Keep, paths: Collection[str]) -> set[str]:
    """The paths that a `keep=` argument names."""
    if callable(keep):
        return set(filter(keep, paths))
    patterns = [keep] if isinstance(keep, (str, re.Pattern)) else keep or []
    return {path for pattern in patterns for path in matches("keep", pattern, paths)}


def patterns(name: str, given: Any, accept: Callable[[Any], bool], wanted: str) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a mapping from a pattern to {wanted}, but got {given!r}.")
    for pattern, value in (given or {}).items():
        matches(name, pattern, ())
        if not accept(value):
            raise ValueError(f"{name}[{pattern!r}] must be {wanted}, but got {value!r}.")
    return dict(given or {})


def first_matches(name: str, spec: Mapping[str, Any], paths: Collection[str]) -> dict[str, str]:
    """For each path that has one, the first pattern that matches it."""
    return {path: pattern for pattern in [*spec][::-1] for path in matches(name, pattern, paths)}
