"""Seeing the modules inside a function: behind our own wrappers, a bound method or a `partial`."""

import functools
import os
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from optax_mp._core import nnx
from optax_mp._core.trees import PyTree
from optax_mp._programs import jaxprs

# So that a source line is the user's, and not a wrapper's.
jaxprs.hide_from_source_lines(os.path.dirname(__file__))

_RECORD = "_optax_mp_wrapper"


class Wrapper(NamedTuple):
    """`function(*args, **kwargs)` is `run(fn, args, kwargs)`."""

    function: Callable
    fn: Callable
    run: Callable[[Callable, tuple, dict[str, Any]], Any]


def wrapped(fn: Callable, run: Callable[[Callable, tuple, dict[str, Any]], Any]) -> Callable:
    if not callable(fn):
        raise TypeError(
            f"fn must be a function or a module, but got {fn!r}. Pass loss, not loss(...)."
        )

    @functools.wraps(fn, updated=())  # a module has attributes that a function must not copy
    def function(*args: Any, **kwargs: Any) -> Any:
        return run(fn, args, kwargs)

    setattr(function, _RECORD, Wrapper(function, fn, run))
    return function


def wrapper_of(function: Any) -> Wrapper | None:
    """The record of a function that `wrapped` made, or None.

    Another decorator may have copied the record, which doesn't count.
    """
    record = vars(function).get(_RECORD) if isinstance(function, types.FunctionType) else None
    return record if record is not None and record.function is function else None


def _holds_mutable(tree: PyTree) -> bool:
    return any(map(nnx.is_mutable, jax.tree.leaves(tree, is_leaf=nnx.is_mutable)))


def opened(fn: Callable) -> tuple[list[PyTree], Callable[[list[PyTree]], Callable]]:
    """The trees in `fn` that count as arguments, and a function that builds `fn` around others."""
    if wrapper := wrapper_of(fn):
        trees, build = opened(wrapper.fn)
        return trees, lambda trees: wrapped(build(trees), wrapper.run)
    if isinstance(fn, types.MethodType) and nnx.is_mutable(fn.__self__):
        return [fn.__self__], lambda trees: types.MethodType(fn.__func__, trees[0])
    if type(fn) is functools.partial:
        inner, build = opened(fn.func)
        trees = [*inner, *fn.args, fn.keywords]
        if _holds_mutable(trees):
            count = len(inner)
            return trees, lambda x: functools.partial(build(x[:count]), *x[count:-1], **x[-1])
    return [fn], lambda trees: trees[0]
