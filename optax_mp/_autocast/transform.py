"""`autocast`, and the way out of it."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from optax_mp._autocast.interpreter import Interpreter
from optax_mp._autocast.products import KEPT_SCOPE, Policy
from optax_mp._core import checks

P = ParamSpec("P")
T = TypeVar("T")


def _named_after(fn: Any) -> Callable:
    """A module has attributes that a function must not copy."""
    if not callable(fn):
        raise TypeError(
            f"fn must be a function or a module, but got {fn!r}. Pass loss, not loss(...)."
        )
    return functools.wraps(fn, updated=())


def autocast(
    fn: Callable[P, T], dtype: jax.typing.DTypeLike = jnp.bfloat16, *, products: str | None = None
) -> Callable[P, T]:
    """`fn` as it runs in float32, but with its matrix products and convolutions in `dtype`.

    They take inputs rounded to `dtype`, sum in float32 and store their result in `dtype`, and so do
    their derivatives. Nothing else rounds. Arguments in 16 bits stand for float32 values, and
    results have the dtypes of the float32 run. An explicit cast, `precision=HIGHEST` and
    `keep_float32` stand.

    Args:
        fn: A function of arrays, of trees with other leaves too, or of NNX modules.
        dtype: bfloat16, float16, or float32 to round nothing.
        products: "float8" runs large matrix products in float8, for reverse-mode derivatives.

    Examples:
        >>> x = jnp.array([1.001, 1.0])
        >>> print(omp.autocast(lambda x: x @ x + x[0])(x))
        3.001
    """
    target = checks.float_dtype("dtype", dtype)
    if target not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise ValueError(
            f"dtype must be bfloat16, float16 or float32, but got {target}. For 8 bits, pass "
            "products='float8'; float64 values are never touched."
        )
    if products is not None:
        checks.choice("products", products, ["float8"])
    policy = Policy(target, in_float8=products == "float8")

    @_named_after(fn)
    def with_low_products(*args: P.args, **kwargs: P.kwargs) -> T:
        return Interpreter(policy).call(fn, *args, **kwargs)

    return with_low_products


def keep_float32(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, with products that an `autocast` around it leaves in float32. Alone it does nothing.

    Args:
        fn: A function or a module, such as a router or an output head.

    Examples:
        >>> x = jnp.array([1.001])
        >>> print(f"{omp.autocast(omp.keep_float32(jnp.dot))(x, x):.3f}")
        1.002
    """

    @_named_after(fn)
    def kept(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.named_scope(KEPT_SCOPE):
            return fn(*args, **kwargs)

    return kept
