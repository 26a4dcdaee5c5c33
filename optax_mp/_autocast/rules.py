"""The rules that decide in which dtypes a matmul runs."""

import enum
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_mp._autocast import graph
from optax_mp._autocast.graph import Matmul, Value
from optax_mp._autocast.patterns import Patterns
from optax_mp._core import jaxprs

KEPT_SCOPE = "keep_float32"
SIXTEEN_BITS = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
_TILE = 16  # a tensor core's least side


class Arithmetic(NamedTuple):
    """How a matmul that is lowered runs."""

    dtype: np.dtype
    in_float8: bool
    reduces_in_float32: bool


class Policy(NamedTuple):
    """The arguments of `autocast`."""

    arithmetic: Arithmetic
    keep: Patterns
    lower: Patterns
    preserve_dtypes: bool
    recompute: bool
    named: bool = False  # for `rounding_report`: whether a decision carries its matmul's names


class Rule(enum.StrEnum):
    """What decided a matmul, as `precision_report` prints it."""

    NOT_ENTERED = "not entered"
    AS_WRITTEN = "as written"
    KEEP_FLOAT32 = "keep_float32"
    KEEP = "keep"
    LOWER = "lower"
    THIN = "thin"
    FIXED_FILTER = "fixed filter"
    BEFORE_A_CHOICE = "before a choice"
    ORDINARY = "ordinary"


UNCHANGED = {Rule.NOT_ENTERED, Rule.AS_WRITTEN}
IN_FLOAT32 = {Rule.KEEP_FLOAT32, Rule.KEEP, Rule.THIN, Rule.FIXED_FILTER}
LOWERED = set(Rule) - UNCHANGED - IN_FLOAT32


def _is_as_written(matmul: Matmul) -> bool:
    """The user has chosen its dtypes: by casting both operands, by `HIGHEST` or by an algorithm."""
    left, right, result = jaxprs.matmul_dtypes(matmul.equation)
    is_open = (
        jnp.float32 in (left, right)
        and all(x == jnp.float32 or x in SIXTEEN_BITS for x in (left, right, result))
        and (result == jnp.float32 or left != right)
    )
    return not (is_open and jaxprs.has_open_precision(matmul.equation))


def _is_kept_by_scope(matmul: Matmul) -> bool:
    """By `keep_float32`, or by an inner autocast that has left it in float32."""
    return KEPT_SCOPE in matmul.site.scopes or bool(matmul.marks)


def _is_small(size: Any) -> bool:
    return isinstance(size, int) and size < _TILE  # a symbolic size counts as large


def _is_convolution(matmul: Matmul) -> bool:
    return jaxprs.MATMULS[jaxprs.name(matmul.equation)] == "convolution"


def _is_thin(matmul: Matmul) -> bool:
    if _is_convolution(matmul):
        return False
    _, rows, terms, columns = jaxprs.sides(matmul.equation)
    return _is_small(terms) or (_is_small(rows) and _is_small(columns))


def _is_fixed_filter(matmul: Matmul) -> bool:
    if not _is_convolution(matmul) or jaxprs.channels_in_a_group(matmul.equation) != 1:
        return False
    kernel = matmul.result.sources[1]
    return not kernel.origin.depends_on_arguments


def before_a_choice(compared: Iterable[Value]) -> set[Value]:
    """The values that reach one of `compared` with no matmul or reduction in between."""

    def sources(value: Value) -> list[Value]:
        name = value.equation and jaxprs.name(value.equation)
        return [] if name in jaxprs.MATMULS or name in jaxprs.REDUCTIONS else value.sources

    return graph.upstream(compared, sources)


def decide(matmuls: list[Matmul], chosen: set[Value], policy: Policy) -> dict[Matmul, Rule]:
    """Each matmul's rule. `chosen` has the values that lie before a choice."""
    # The first that applies decides.
    table: dict[Rule, Callable[[Matmul], bool]] = {
        Rule.NOT_ENTERED: lambda matmul: not matmul.site.entered,
        Rule.AS_WRITTEN: _is_as_written,
        Rule.KEEP_FLOAT32: _is_kept_by_scope,
        Rule.KEEP: policy.keep.match,
        Rule.LOWER: policy.lower.match,
        Rule.THIN: _is_thin,
        Rule.FIXED_FILTER: _is_fixed_filter,
        Rule.BEFORE_A_CHOICE: lambda matmul: matmul.result in chosen,
        Rule.ORDINARY: lambda matmul: True,
    }
    rules = {x: next(rule for rule, applies in table.items() if applies(x)) for x in matmuls}
    return rules | _inherited(rules)


def _family(matmul: Matmul) -> tuple:
    """What a matmul has in common with its derivatives: its line, and its sides in some order."""
    batch, *sides = map(str, jaxprs.sides(matmul.equation))
    return jaxprs.source_line(matmul.equation), batch, *sorted(sides)


def _inherited(rules: dict[Matmul, Rule]) -> dict[Matmul, Rule]:
    """In a function that takes a gradient itself, a float32 matmul's derivatives follow it."""
    backward = [x for x in rules if x.site.backward_passes and rules[x] not in UNCHANGED]
    if not backward:
        return {}
    kept = {(_family(x), x.site.backward_passes): rules[x] for x in rules if rules[x] in IN_FLOAT32}
    inherited = {}
    for matmul in backward:
        for passes in range(matmul.site.backward_passes):
            if rule := kept.get((_family(matmul), passes)):
                inherited[matmul] = rule
    return inherited
