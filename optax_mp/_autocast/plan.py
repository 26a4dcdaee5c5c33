"""The pass that decides everything before a program runs again.

A plan is hashable, and two calls of one program that are treated alike have equal plans. So a
layer that is called forty times is rewritten once.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_mp._autocast import (
    activations,
    attention,
    float8,
    labels,
    matmul_graph,
    origins,
    preserved,
    primitives,
    recompute,
    rules,
    uses,
)
from optax_mp._autocast.activations import Activation
from optax_mp._autocast.attention import Keys
from optax_mp._autocast.matmul_graph import Matmul, MatmulGraph, Names
from optax_mp._autocast.origins import Origin, Source, is_variable
from optax_mp._autocast.rules import Policy, Rule
from optax_mp._autocast.uses import Use, Uses
from optax_mp._core import platforms
from optax_mp._core.warn import warn
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Site, Value
from optax_mp._programs.jaxprs import Atom, Program
from optax_mp._programs.precision import KEPT_SCOPE
from optax_mp._programs.tracing import CUDNN

_ANY_ARGUMENT = origins.Argument("", 0, 0)


class Decision(NamedTuple):
    rule: Rule
    is_marked: bool  # by an inner autocast, whose decision is respected
    # If the policy is `named`: the matmul's own, or in a handwritten derivative its function's.
    names: tuple[Names, ...] = ()
    keys: Keys | None = None  # for an attention whose keys are centred
    table_side: int | None = None  # for a one-hot or a mask: which operand the other one is


class Surroundings(NamedTuple):
    """What the rules of a custom derivative need to know, as they are traced and planned later."""

    policy: Policy
    scopes: tuple[str, ...]
    operands: tuple[Origin, ...]
    uses: tuple[frozenset[Use], ...]  # of each result
    # A handwritten derivative has other lines and shapes than its function. If the function runs
    # in one way throughout, in float32 or as written, this is the rule for all of the derivative.
    inherited: Rule | None
    names: tuple[Names, ...]  # of the function's downcast matmuls, if the policy is `named`


class Inner(NamedTuple):
    """The plans for the programs that an equation runs."""

    plans: tuple["Plan", ...]
    surroundings: Surroundings | None = None
    saving: recompute.Saving | None = None  # for a scan whose body goes under a checkpoint


class Plan(NamedTuple):
    """The decisions for one call of a program. An equation that has none runs as it was traced."""

    steps: tuple[tuple[int, Decision | Inner], ...]  # by the equations' positions
    held: tuple[tuple[Atom, np.dtype], ...]  # the variables that `preserve_dtypes` keeps in 16 bits
    activations: tuple[Activation, ...]


@dataclasses.dataclass
class _Planner:
    policy: Policy
    decided: dict[Matmul, Rule]
    uses: Uses
    keys: dict[Matmul, Keys]
    held: dict[Value, np.dtype]
    of_function: tuple[Names, ...] = ()  # in the rule of a custom derivative
    recomputes_activations: bool = False

    def _names(self, matmul: Matmul) -> tuple[Names, ...]:
        if not self.policy.named or self.decided[matmul] not in rules.DOWNCAST:
            return ()
        own = matmul.names()
        # A rule doesn't know the numbers of its function's matmuls.
        alike = tuple(x for x in self.of_function if x._replace(number="") == own)
        return alike or self.of_function or (own,)

    def _decision(self, matmul: Matmul) -> Decision:
        rule = self.decided[matmul]
        keys = self.keys.get(matmul) if rule is Rule.CHOICE else None
        table_side = int(is_variable(matmul.operands[1])) if rule is Rule.ONE_HOT else None
        return Decision(rule, bool(matmul.marks), self._names(matmul), keys, table_side)

    def plan(self, call: MatmulGraph) -> Plan:
        steps: dict[int, Decision | Inner] = {
            position: self._decision(matmul) for position, matmul in call.own_matmuls.items()
        }
        equations = jaxprs.equations(call.program)
        for position, calls in call.inner.items():
            if step := self._step(equations[position], calls):
                steps[position] = step
        held = [(var, self.held[x]) for var, x in call.values.items() if x in self.held]
        found = activations.find(call) if self.recomputes_activations else ()
        return Plan(tuple(steps.items()), tuple(held), tuple(found))

    def _step(
        self, equation: jaxprs.Equation, calls: Sequence[MatmulGraph]
    ) -> Decision | Inner | None:
        kind = jaxprs.call_kind(equation)
        has_matmuls = any(call.matmuls for call in calls)
        if kind is None:
            if has_matmuls and jaxprs.name(equation) not in primitives.KERNELS_AND_SOLVERS:
                warn(
                    f"autocast can't enter the call at {jaxprs.source_line(equation)}, so its "
                    "matmuls stay in float32. Put autocast inside that call, or turn off what "
                    "makes it: optimize_remat=True, or a flag such as jax_custom_vjp3 or jax_scan3."
                )
            return Decision(Rule.NOT_ENTERED, is_marked=False) if has_matmuls else None
        may_recompute = kind == "scan" and self.policy.recompute
        if may_recompute and (saving := recompute.saving(equation, calls[0], self.uses)):
            # The checkpoint's policy reaches the scans inside, but not through another checkpoint.
            inside = dataclasses.replace(self, policy=self.policy._replace(recompute=False))
            return Inner((inside.plan(calls[0]),), saving=saving)
        plans = tuple(map(self.plan, calls))
        matters = any(plan.steps or plan.held for plan in plans)
        matters |= kind == "call" and labels.are_picked_in(calls[0].program)
        # A rule that closes over a traced value must be run by us, even if it has no matmuls.
        if kind == "custom_vjp" or (
            kind == "custom_jvp" and (matters or jaxprs.closed_over(equation))
        ):
            return Inner(plans, self._surroundings(calls[0]))
        return Inner(plans) if matters else None

    def _surroundings(self, call: MatmulGraph) -> Surroundings:
        own_rules = [self.decided[matmul] for matmul in call.matmuls]
        changed = [rule for rule in own_rules if rule not in rules.UNCHANGED]
        inherited = None
        if not changed:
            inherited = Rule.AS_WRITTEN
        elif rules.IN_FLOAT32.issuperset(changed):
            inherited = changed[0]
        scopes, operands = call.site.scopes, [x.origin for x in call.inputs]
        if self.policy.keep.is_empty and self.policy.lower.is_empty and not self.policy.named:
            # No pattern reads the names, and they would make the plans of like layers differ.
            scopes = tuple(x for x in scopes if x == KEPT_SCOPE or x.startswith(matmul_graph.MARK))
            operands = [x._replace(argument=x.argument and _ANY_ARGUMENT) for x in operands]
        used = tuple(frozenset(u for u in Use if x in self.uses[u]) for x in call.outputs)
        names = tuple(x for matmul in call.matmuls for x in self._names(matmul))
        return Surroundings(self.policy, scopes, tuple(operands), used, inherited, names)


def _planner(call: MatmulGraph, found: Uses, policy: Policy) -> _Planner:
    keys = attention.keys_to_centre(call, found)
    return _Planner(policy, rules.decide(call, found, keys, policy), found, keys, {})


def _warn_of_constant_weights(decided: dict[Matmul, Rule]) -> None:
    closed_over = [
        matmul
        for matmul, rule in decided.items()
        if rule is Rule.CONSTANT
        and {x.origin.source for x in matmul.operands} & {Source.CLOSED_OVER}
    ]
    if not closed_over:
        return
    lost, total = (sum(x.operations for x in each) for each in (closed_over, decided))
    if isinstance(total, int) and 2 * lost > total:
        warn(
            f"autocast leaves {lost / total:.0%} of the matmuls' arithmetic in float32, as it "
            "reads float32 arrays that the function closes over, like constants. If they are "
            "weights or data, pass them as arguments, cast them to 16 bits, or name those matmuls "
            "in lower=. If they are constants, name them in keep=."
        )


def _warn_of_little_float8(decided: dict[Matmul, Rule]) -> None:
    left_out: collections.Counter[str] = collections.Counter()
    for matmul, rule in decided.items():
        if rule is Rule.KEEP:  # the user knows
            continue
        by_its_rule = None if rule in rules.IN_FLOAT8 else f"falls under the rule {rule.value!r}"
        if reason := float8.obstacle(matmul.equation) or by_its_rule:
            left_out[reason] += matmul.operations
    total = sum(x.operations for x in decided)
    if isinstance(total, int) and 3 * left_out.total() > total:
        warn(
            f"products='float8' leaves {left_out.total() / total:.0%} of the matmuls' arithmetic "
            f"in 16 bits or more. The largest part {left_out.most_common(1)[0][0]}. "
            "precision_report lists them all."
        )


def _refuse_a_wide_bias_for_cudnn(call: MatmulGraph) -> None:
    for node in (x for x in call.walk() if x.name == "dot_product_attention_fwd_wrapper"):
        query, _, _, bias = node.operands[:4]
        if bias.size and bias.dtype != query.dtype:
            raise TypeError(
                f"cuDNN's attention gets a {bias.dtype} bias beside {query.dtype} queries. {CUDNN}"
            )


def for_function(call: MatmulGraph, arguments: Sequence[Any], policy: Policy) -> Plan:
    """The plan for the user's function, which was called with `arguments`."""
    policy.keep.refuse_unmatched(call.matmuls)
    policy.lower.refuse_unmatched(call.matmuls)
    _refuse_a_wide_bias_for_cudnn(call)
    planner = _planner(call, uses.of_function(call), policy)
    if policy.arithmetic.dtype != np.float32:
        _warn_of_constant_weights(planner.decided)
    if policy.arithmetic.in_float8:
        _warn_of_little_float8(planner.decided)
    planner.recomputes_activations = policy.recompute and platforms.traced_for(arguments) == "gpu"
    if policy.preserve_dtypes:
        planner.held = preserved.held_in_16_bits(call, arguments)
    return planner.plan(call)


def rules_of(call: MatmulGraph, policy: Policy) -> dict[Matmul, Rule]:
    """The rule of each matmul, as `for_function` decides it."""
    return _planner(call, uses.of_function(call), policy).decided


def for_rule(program: Program, surroundings: Surroundings) -> tuple[Plan, tuple[Origin, ...]]:
    """The plan for a custom derivative's rule, and the origins of the rule's results.

    The rule's first inputs and results are those that `surroundings` describes.
    """
    call = MatmulGraph(program, site=Site(surroundings.scopes))
    known = itertools.chain(surroundings.operands, itertools.repeat(origins.COMPUTED))
    origins.fill_in(call, known)
    results = list(zip(call.outputs, surroundings.uses))
    found = uses.find(call, {use: [x for x, used in results if use in used] for use in Use})
    planner = _planner(call, found, surroundings.policy)
    planner.of_function = surroundings.names
    for matmul, rule in planner.decided.items():
        if surroundings.inherited and rule not in rules.UNCHANGED:
            planner.decided[matmul] = surroundings.inherited
    return planner.plan(call), tuple(x.origin for x in call.outputs)
