"""The dtypes that a function computes in."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from optax_mp._autocast import matmul_graph, primitives
from optax_mp._autocast.matmul_graph import MatmulGraph
from optax_mp._core.tables import Report, Table
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Value
from optax_mp._programs.tracing import tracing


class Product(NamedTuple):
    """A matmul or a convolution."""

    source: str
    kind: str
    dtypes: tuple[str, str, str]  # of the two operands and of the result
    operations: int  # a `while_loop` counts once, and a `cond` with all its branches
    rule: str  # empty outside an autocast
    weight: str
    scope: str
    line: str


class Risk(NamedTuple):
    """A float16 operation that can overflow without leaving an inf in the gradients."""

    source: str
    kind: str


def _product(found: matmul_graph.Matmul) -> Product:
    equation = found.equation
    left, right, result = (x.name for x in jaxprs.matmul_dtypes(equation))
    kind = jaxprs.MATMULS[jaxprs.name(equation)]
    rule, names = found.marks[-1] if found.marks else "", found.names()
    return Product(
        jaxprs.source_line(equation),
        kind,
        (left, right, result),
        found.operations,
        rule,
        names.weight,
        names.scope,
        names.line,
    )


def _risk(value: Value) -> str | None:
    """What kind of risk the float16 `value` is, if any."""
    operation = primitives.arithmetic(value.equation)
    if operation == "cast":  # `jnp.sum` adds in float32, and casts the total back
        source = value.sources[0].equation
        return "sum" if source is not None and primitives.arithmetic(source) == "sum" else None
    return operation


def _risks(call: MatmulGraph) -> Iterator[Risk]:
    for node in call.walk():
        results = [x for x in node.results if x.dtype == jnp.float16]
        if results and not node.calls and (kind := _risk(results[0])):
            yield Risk(jaxprs.source_line(node.equation), kind)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PrecisionReport(Report):
    """What `precision_report` found.

    Attributes:
        products: Each matmul or convolution, with its `source`, `kind`, `dtypes` and `operations`;
            the `rule` of the autocast that decided it; and the names that `keep` and `lower`
            search: its `weight`, `scope` and `line`.
        risks: Each float16 square, power, sum or exponential, with its `source` and `kind`.
    """

    products: list[Product]
    risks: list[Risk]

    def share(self, dtype: Any) -> float:
        """The share of the matmuls' and convolutions' arithmetic that has an operand in `dtype`."""
        name = jnp.dtype(dtype).name
        return sum(x.operations for x in self.products if name in x.dtypes[:2]) / self._total()

    def _total(self) -> int:
        return max(sum(x.operations for x in self.products), 1)

    def _table(self) -> Table:
        rows = [(x.source, "", "", x.kind, "float16", "may overflow", "") for x in self.risks]
        float32_first = sorted(
            self.products, key=lambda x: ("float32" not in x.dtypes[:2], -x.operations)
        )
        total = self._total()
        for x in float32_first:
            dtypes = "{} × {} → {}".format(*x.dtypes)
            share = f"{x.operations / total:.1%}"
            rows.append((x.line, x.weight, x.scope, x.kind, dtypes, x.rule, share))
        summary = (
            f"{len(self.products):,} matmuls and convolutions, with "
            f"{self.share(jnp.float32):.1%} of their arithmetic in float32; "
            f"{len(self.risks):,} float16 operations may overflow"
        )
        header = "line", "weight", "scope", "what", "dtypes", "rule", "share"
        return Table("Precision", header, rows, summary).without_empty_columns()


def precision_report(fn: Callable, *args: Any, **kwargs: Any) -> PrecisionReport:
    """Traces `fn(*args, **kwargs)`, and lists its matmuls and its risky float16 operations.

    Nothing runs. For the backward pass too, pass `jax.grad(fn)`.

    Args:
        fn: Any function, under `autocast` or not.
        *args: Its arguments. An array may be a `jax.ShapeDtypeStruct`.
        **kwargs: Its keyword arguments.

    Returns:
        A `PrecisionReport`, which prints as a table.

    Examples:
        >>> x, weights = jnp.ones((16, 16)), jnp.ones((16, 16), jnp.float16)
        >>> omp.precision_report(jnp.dot, x, weights).share(jnp.float32)
        1.0
        >>> omp.precision_report(omp.autocast(jnp.dot), x, weights).share(jnp.float32)
        0.0
    """
    with tracing(fn, args, kwargs, upcast=False) as traced:
        call = matmul_graph.of_function(traced)
    return PrecisionReport(list(map(_product, call.matmuls)), list(_risks(call)))
