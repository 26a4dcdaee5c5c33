"""`autocast`, and `keep_float32`, which exempts a part of a model from it."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from optax_mp._autocast.interpreter import Interpreter
from optax_mp._autocast.patterns import Patterns
from optax_mp._autocast.rules import Arithmetic, Policy
from optax_mp._core import checks
from optax_mp._fusion import support
from optax_mp._programs import jaxprs
from optax_mp._programs.precision import KEPT_SCOPE
from optax_mp._programs.wrappers import wrapped, wrapper_of

P = ParamSpec("P")
T = TypeVar("T")

# So that a matmul's source line is the user's, and not that of `keep_float32`.
jaxprs.hide_from_source_lines(os.path.dirname(__file__))


def autocast(
    fn: Callable[P, T],
    dtype: jax.typing.DTypeLike = jnp.bfloat16,
    *,
    attention: Callable | str | None = None,
    products: str | None = None,
    keep: checks.Keep = None,
    lower: checks.Keep = None,
    preserve_dtypes: bool = False,
    recompute: bool = True,
    reduce_dtype: jax.typing.DTypeLike | None = None,
) -> Callable[P, T]:
    """`fn` as it runs in float32, but with the matmuls and convolutions of its layers in `dtype`.

    They take inputs rounded to `dtype`, sum in float32 and store their result in `dtype`, and so do
    their derivatives. Nothing else rounds. A matmul that is thin, has a constant operand, or feeds
    a sine or a solve stays in float32. Scores, logits and last results are stored in float32.

    Args:
        fn: A function of arrays, of trees with other leaves too, or of NNX objects; or a module.
        dtype: bfloat16, float16, or float32 to round nothing.
        attention: A fused kernel for the attentions, which then have first derivatives in reverse
            mode only. "auto" is cuDNN wherever that is known to work, and otherwise XLA. "cudnn"
            insists. A function takes those arguments of `jax.nn.dot_product_attention` that are
            needed, and may decline by raising `NotImplementedError`. None is XLA.
        products: "float8" runs large matmuls in float8, for reverse-mode derivatives.
        keep: The matmuls and convolutions that stay in float32: a regular expression, several, or
            a function of a name. Each is searched in the path of the weight, in the named scopes,
            and in the source line, such as "model.py:12". `precision_report` shows those names.
            An expression that matches nothing is refused.
        lower: The matmuls and convolutions that run wholly in `dtype`, whatever their shape and
            use: a regular expression, several, or a function of a name. `keep`, `keep_float32` and
            `precision="highest"` win over it.
        preserve_dtypes: Whether a result that is a 16-bit argument, or that argument with some
            elements replaced, keeps its dtype: a key-value cache, or frozen weights.
        recompute: Whether the derivative of a `scan` saves only the matmuls' results, and computes
            the elementwise work again. It changes no value. No matmul runs twice, but one that
            makes a chunk of logits. A body stays as it is if it has effects or a `jax.checkpoint`
            of its own, or if that would save no memory. On a GPU, an activation between two
            unrolled matmuls is computed again too.
        reduce_dtype: float32 adds the parts of a matmul whose sum is split over devices, such as a
            data-parallel weight gradient, in float32. It has reverse-mode derivatives only. None is
            `dtype`, with half the traffic.

    Returns:
        A function with the arguments of `fn`. Those in 16 bits stand for float32 values, and its
        results have the dtypes of the float32 run.

    References:
        Micikevicius et al., Mixed Precision Training, 2018: <https://arxiv.org/abs/1710.03740>

        Micikevicius et al., FP8 Formats for Deep Learning, 2022:
        <https://arxiv.org/abs/2209.05433>

    Examples:
        >>> x, kernel = jnp.full((16, 16), 1.001), jnp.eye(16)
        >>> print(omp.autocast(lambda x, kernel: x @ kernel + x)(x, kernel)[0, 0])
        2.001
    """
    target = checks.float_dtype("dtype", dtype)
    if target not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise ValueError(
            f"dtype must be bfloat16, float16 or float32, but got {target}. For 8 bits, pass "
            "products='float8'; float64 values are never touched."
        )
    if products is not None:
        checks.choice("products", products, ["float8"])
    reduced_in = (
        target if reduce_dtype is None else checks.float_dtype("reduce_dtype", reduce_dtype)
    )
    if reduced_in not in (target, jnp.float32):
        raise ValueError(f"reduce_dtype must be None, float32 or {target}, but got {reduced_in}.")
    policy = Policy(
        Arithmetic(target, products == "float8", reduces_in_float32=reduced_in != target),
        Patterns.of("keep", keep),
        Patterns.of("lower", lower),
        preserve_dtypes,
        recompute,
        support.checked(attention),
    )
    named = {"attention": attention, "products": products, "keep": keep, "lower": lower}
    given: dict[str, Any] = {name: x for name, x in named.items() if x is not None}
    given["dtype"] = target
    given |= {"preserve_dtypes": True} if preserve_dtypes else {}
    given |= {} if recompute else {"recompute": False}
    given |= {} if reduced_in == target else {"reduce_dtype": reduced_in}
    return wrapped(fn, _Autocast(policy, given))


@dataclasses.dataclass(frozen=True)
class _Autocast(Interpreter):
    options: dict[str, Any] = dataclasses.field(compare=False)  # those that were given


def without_autocast(fn: Callable) -> tuple[Callable, dict[str, Any]]:
    """The function inside an `autocast`, and its options; or `fn` itself, and none."""
    wrapper = wrapper_of(fn)
    if wrapper is None or not isinstance(wrapper.run, _Autocast):
        return fn, {}
    return wrapper.fn, wrapper.run.options


def _in_kept_scope(fn: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    with jax.named_scope(KEPT_SCOPE):
        return fn(*args, **kwargs)


def keep_float32(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, with matmuls and convolutions that an `autocast` around it leaves in float32.

    They get `precision="highest"` there. Outside an `autocast` it does nothing.

    Args:
        fn: A function or a module, such as a router or an output head.

    Returns:
        A function with the arguments and results of `fn`.

    Examples:
        >>> x, kernel = jnp.full((16, 16), 1.001), jnp.eye(16)
        >>> print(omp.autocast(omp.keep_float32(jnp.dot))(x, kernel)[0, 0])
        1.001
    """
    return wrapped(fn, _in_kept_scope)
