"""The rules that decide in which dtypes a matmul runs."""

import enum
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_mp._autocast.matmul_graph import Matmul, MatmulGraph
from optax_mp._autocast.origins import Source, is_variable
from optax_mp._autocast.patterns import Patterns
from optax_mp._autocast.uses import Use, Uses, go_only_into
from optax_mp._core.dtypes import SIXTEEN_BITS
from optax_mp._fusion.support import Kernel
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Value
from optax_mp._programs.precision import KEPT_SCOPE, has_open_precision

_VIEWS_AND_LOOKUPS = jaxprs.VIEWS | {"gather", "reduce_precision"}
_TILE = 16  # a tensor core's least side


class Arithmetic(NamedTuple):
    """How a matmul that is downcast runs."""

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
    kernel: Kernel | None
    named: bool = False  # for `rounding_report`: whether a decision carries its matmul's names


class Rule(enum.StrEnum):
    """What decided a matmul, as `precision_report` prints it."""

    NOT_ENTERED = "not entered"
    AS_WRITTEN = "as written"
    KEEP_FLOAT32 = "keep_float32"
    KEEP = "keep"
    LOWER = "lower"
    SAME_OPERANDS = "same operands"
    STEM = "stem"
    THIN = "thin"
    ILL_CONDITIONED = "angle or solve"
    DISPATCH = "dispatch"
    ONE_HOT = "one-hot or mask"
    CONSTANT = "constant operand"
    CHOICE = "softmax or top-k"
    LAST = "last"
    VECTOR = "vector"
    QUERY_OR_KEY = "query or key"
    LAYER = "layer"


UNCHANGED = {Rule.NOT_ENTERED, Rule.AS_WRITTEN}
IN_FLOAT32 = {
    Rule.KEEP_FLOAT32,
    Rule.KEEP,
    Rule.STEM,
    Rule.THIN,
    Rule.ILL_CONDITIONED,
    Rule.CONSTANT,
}
DOWNCAST = set(Rule) - UNCHANGED - IN_FLOAT32
IN_FLOAT8 = {Rule.LAYER, Rule.LOWER, Rule.QUERY_OR_KEY, Rule.LAST}
STORED_IN_16_BITS = {Rule.LAYER, Rule.LOWER, Rule.DISPATCH}


def _is_as_written(matmul: Matmul) -> bool:
    """Whether the user has chosen the matmul's dtypes: by casting both operands, by a precision or
    by an algorithm.
    """
    left, right, result = jaxprs.matmul_dtypes(matmul.equation)
    is_open = (
        jnp.float32 in (left, right)
        and all(x in (jnp.float32, *SIXTEEN_BITS, np.bool_) for x in (left, right, result))
        and (result == jnp.float32 or left != right)
    )
    return not (is_open and has_open_precision(matmul.equation))


def _is_kept_by_scope(matmul: Matmul) -> bool:
    """Whether `keep_float32`, or an inner autocast, has left the matmul in float32."""
    return KEPT_SCOPE in matmul.site.scopes or bool(matmul.marks)


def is_small(size: Any) -> bool:
    return isinstance(size, int) and size < _TILE  # a symbolic size counts as large


def is_convolution(equation: jaxprs.Equation) -> bool:
    return jaxprs.MATMULS[jaxprs.name(equation)] == "convolution"


def _is_thin(matmul: Matmul) -> bool:
    if is_convolution(matmul.equation):
        return is_small(jaxprs.input_channels(matmul.equation))
    _, rows, terms, columns = jaxprs.dimensions(matmul.equation)
    return is_small(terms) or (is_small(rows) and is_small(columns))


def _is_a_stem(matmul: Matmul, uses: Uses) -> bool:
    """Whether it is a learned convolution of few channels, with enough taps for tensor cores."""
    if not is_convolution(matmul.equation) or not _is_thin(matmul):
        return False
    if any(matmul.equation.params[x] > 1 for x in ("feature_group_count", "batch_group_count")):
        return False
    is_learned = all(map(is_variable, matmul.operands))
    has_many_taps = not is_small(jaxprs.dimensions(matmul.equation).terms)
    return is_learned and has_many_taps and matmul.result not in uses[Use.ILL_CONDITIONED]


def _is_one_hot(matmul: Matmul) -> bool:
    sources = {x.origin.source for x in matmul.operands}
    is_dot = jaxprs.name(matmul.equation) == "dot_general"
    return is_dot and sources == {Source.ZEROS_AND_ONES, Source.VARIABLE}


def _is_last(matmul: Matmul, uses: Uses) -> bool:
    """Whether the function returns the matmul's result.

    A layer's result that is only summed up, as for batch statistics, doesn't count.
    """
    goes_on = matmul.result in uses[Use.MATMUL]
    return matmul.result in uses[Use.RESULT_UNREDUCED if goes_on else Use.RESULT]


def _is_by_a_vector(matmul: Matmul) -> bool:
    _, rows, _, columns = jaxprs.dimensions(matmul.equation)
    return any(isinstance(side, int) and side == 1 for side in (rows, columns))


def decide(
    call: MatmulGraph, uses: Uses, centred: Collection[Matmul], policy: Policy
) -> dict[Matmul, Rule]:
    """The rule of each matmul. `centred` has the attentions whose keys are centred."""
    # The first that applies decides.
    table: dict[Rule, Callable[[Matmul], bool]] = {
        Rule.NOT_ENTERED: lambda matmul: not matmul.site.entered,
        Rule.AS_WRITTEN: _is_as_written,
        Rule.KEEP_FLOAT32: _is_kept_by_scope,
        Rule.KEEP: policy.keep.match,
        Rule.LOWER: policy.lower.match,
        Rule.STEM: lambda matmul: _is_a_stem(matmul, uses),
        Rule.THIN: _is_thin,
        Rule.ILL_CONDITIONED: lambda matmul: matmul.result in uses[Use.ILL_CONDITIONED],
        Rule.ONE_HOT: _is_one_hot,
        Rule.CONSTANT: lambda matmul: not all(is_variable(x) for x in matmul.operands),
        Rule.CHOICE: lambda matmul: matmul.result in uses[Use.CHOICE],
        Rule.LAST: lambda matmul: _is_last(matmul, uses),
        Rule.VECTOR: _is_by_a_vector,
        Rule.QUERY_OR_KEY: lambda matmul: matmul.result in uses[Use.SCORES],
        Rule.LAYER: lambda matmul: True,
    }
    rules = {x: next(rule for rule, applies in table.items() if applies(x)) for x in call.matmuls}
    rules |= _with_the_same_operands(rules)
    rules |= _rounded_anyway(rules, call, centred)
    return rules | _inherited(rules)


def _with_the_same_operands(rules: dict[Matmul, Rule]) -> dict[Matmul, Rule]:
    """A thin matmul that picks some of the logits again must round as they do.

    Or a target's logit could exceed the logsumexp of all, and the loss would fall below zero.
    """

    def arrays(matmul: Matmul) -> frozenset[Value]:
        return frozenset(x.viewed(_VIEWS_AND_LOOKUPS) for x in matmul.operands)

    thin = [
        x
        for x in rules
        if rules[x] is Rule.THIN and not is_small(jaxprs.dimensions(x.equation).terms)
    ]
    logits = {arrays(x) for x in rules if rules[x] is Rule.CHOICE} if thin else set()
    return {x: Rule.SAME_OPERANDS for x in thin if len(arrays(x)) == 2 and arrays(x) in logits}


def _rounded_anyway(
    rules: dict[Matmul, Rule], call: MatmulGraph, centred: Collection[Matmul]
) -> dict[Matmul, Rule]:
    """A result needs no float32 if its only readers round it as it is.

    And what a one-hot selects for such readers may as well be rounded before as after.
    """
    cheaper = {Rule.ONE_HOT: Rule.DISPATCH, Rule.QUERY_OR_KEY: Rule.LAYER}
    if cheaper.keys().isdisjoint(rules.values()):
        return {}
    rounding = DOWNCAST - {Rule.ONE_HOT}
    rounded = go_only_into((x for x in rules if rules[x] in rounding and x not in centred), call)
    return {
        x: cheaper[rule] for x, rule in rules.items() if rule in cheaper and x.result in rounded
    }


def _family(matmul: Matmul) -> tuple:
    """What a matmul has in common with its derivatives: its line, and its sides in some order."""
    batch, *sides = map(str, jaxprs.dimensions(matmul.equation))
    return jaxprs.source_line(matmul.equation), batch, *sorted(sides)


def _inherited(rules: dict[Matmul, Rule]) -> dict[Matmul, Rule]:
    """In a function that takes a gradient itself, a float32 matmul's derivatives follow it.

    Like layers are of one family, so a derivative must also share an operand with its matmul, or
    with another derivative of it.
    """
    if not any(x.site.backward_passes for x in rules):
        return {}
    kept: dict[tuple, Rule] = {}
    inherited = {}
    for matmul, rule in rules.items():
        keys = [(_family(matmul), x.viewed(_VIEWS_AND_LOOKUPS)) for x in matmul.operands]
        found = next((kept[key] for key in keys if key in kept), None)
        if found and matmul.site.backward_passes and rule not in UNCHANGED:
            rule = inherited[matmul] = found
        if rule in IN_FLOAT32:
            kept |= dict.fromkeys(keys, rule)
    return inherited
