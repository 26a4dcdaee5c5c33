"""The dtypes that a function computes in."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from optax_mp._autocast import jaxprs
from optax_mp._autocast.arguments import trace
from optax_mp._autocast.jaxprs import Equation, Program
from optax_mp._core.tables import Report, Table

_SUMS = ("reduce_sum", "cumsum")
_RISKS = {"square": "square", "integer_pow": "power", "exp": "exponential", "exp2": "exponential"}
_RISKS |= dict.fromkeys(_SUMS, "sum")


class Product(NamedTuple):
    source: str
    kind: str
    dtypes: tuple[str, str, str]  # of the two operands and of the result
    operations: int  # a `while_loop` counts once, and a `cond` with all its branches


class Risk(NamedTuple):
    """A float16 operation that can overflow without leaving an inf in the gradients."""

    source: str
    kind: str


def _equations(program: Program, trips: int = 1) -> Iterator[tuple[Equation, int]]:
    for equation in jaxprs.bare(program).eqns:
        yield equation, trips
        length = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner in jaxprs.inner_programs(equation):
            yield from _equations(inner, trips * length)


def _kind_and_terms(equation: Equation) -> tuple[str, int]:
    """What a product is, and how many multiplications it takes."""
    left, right, result = (x.aval for x in (*equation.invars[:2], *equation.outvars))
    if equation.primitive.name == "ragged_dot_general":
        numbers = equation.params["ragged_dot_dimension_numbers"]
        (_, summed), (_, batch) = numbers.dot_dimension_numbers
        taken = *summed, *batch, *numbers.rhs_group_dimensions
        columns = math.prod(size for axis, size in enumerate(right.shape) if axis not in taken)
        return "ragged product", left.size * columns
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return "product", result.size * math.prod(left.shape[axis] for axis in numbers[0][0])
    return "convolution", result.size * (right.size // max(right.shape[numbers.rhs_spec[0]], 1))


def _product(equation: Equation, trips: int) -> Product:
    kind, terms = _kind_and_terms(equation)
    left, right, result = (x.aval.dtype.name for x in (*equation.invars[:2], *equation.outvars))
    return Product(jaxprs.source_line(equation), kind, (left, right, result), 2 * terms * trips)


def _risk(equation: Equation, sums: set[int]) -> str | None:
    name, operands = equation.primitive.name, equation.invars
    if not any(getattr(x.aval, "dtype", None) == jnp.float16 for x in equation.outvars):
        return None
    if name == "mul" and operands[0] is operands[1]:
        return "square"
    if name == "convert_element_type" and id(operands[0]) in sums:  # as `jnp.sum` does it
        return "sum"
    return "square" if name == "integer_pow" and equation.params["y"] == 2 else _RISKS.get(name)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PrecisionReport(Report):
    """What `precision_report` found.

    Attributes:
        products: Each product or convolution, with its `source`, `kind`, `dtypes` and `operations`.
        risks: Each float16 square, power, sum or exponential, with its `source` and `kind`.
    """

    products: list[Product]
    risks: list[Risk]

    def share(self, dtype: Any) -> float:
        """The share of the products' arithmetic that has an operand in `dtype`."""
        name = jnp.dtype(dtype).name
        return self._share(sum(x.operations for x in self.products if name in x.dtypes[:2]))

    def _share(self, operations: int) -> float:
        return operations / max(sum(x.operations for x in self.products), 1)

    def _table(self) -> Table:
        rows = [(x.source, x.kind, "float16", "may overflow") for x in self.risks]
        float32_first = sorted(
            self.products, key=lambda x: ("float32" not in x.dtypes[:2], -x.operations)
        )
        for x in float32_first:
            dtypes = "{} × {} → {}".format(*x.dtypes)
            rows.append((x.source, x.kind, dtypes, f"{self._share(x.operations):.1%}"))
        summary = (
            f"{len(self.products):,} products, with {self.share(jnp.float32):.1%} of their "
            f"arithmetic in float32; {len(self.risks):,} float16 operations may overflow"
        )
        return Table("Precision", ("where", "what", "dtypes", "share"), rows, summary)


def precision_report(fn: Callable, *args: Any, **kwargs: Any) -> PrecisionReport:
    """Traces `fn(*args, **kwargs)`, and lists its products and its risky float16 operations.

    Nothing runs. For the backward pass too, pass `jax.grad(fn)`.

    Args:
        fn: Any function, under `autocast` or not.
        *args: Its arguments. An array may be a `jax.ShapeDtypeStruct`.
        **kwargs: Its keyword arguments.

    Examples:
        >>> weights, x = jnp.ones((4, 4), jnp.float16), jnp.ones(4)
        >>> omp.precision_report(jnp.dot, weights, x).share(jnp.float32)
        1.0
        >>> omp.precision_report(omp.autocast(jnp.dot), weights, x).share(jnp.float32)
        0.0
    """
    equations = list(_equations(trace(fn, args, kwargs, widen=False).program))
    sums = {id(x.outvars[0]) for x, _ in equations if x.primitive.name in _SUMS}
    products = [_product(x, trips) for x, trips in equations if x.primitive.name in jaxprs.PRODUCTS]
    risks = [Risk(jaxprs.source_line(x), kind) for x, _ in equations if (kind := _risk(x, sums))]
    return PrecisionReport(products, risks)
