"""The programs that the report compiles. Their number doesn't depend on the model."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_mp._autocast import matmuls, rules
from optax_mp._autocast.interpreter import Interpreter, keeping_all
from optax_mp._autocast.matmul_graph import Names
from optax_mp._autocast.patterns import Patterns
from optax_mp._autocast.plan import Decision
from optax_mp._autocast.rules import Policy
from optax_mp._core.dtypes import is_inexact, upcast
from optax_mp._core.platforms import KEEP_ROUNDINGS
from optax_mp._programs.jaxprs import Equation
from optax_mp._programs.tracing import Traced
from optax_mp._reports.rounding.errors import GRADIENT, Judge, Outcome
from optax_mp._reports.rounding.rows import Magnitudes, Ranges

_jit = functools.partial(jax.jit, compiler_options=KEEP_ROUNDINGS)


@dataclasses.dataclass(frozen=True)
class _Watching(Interpreter):
    """Runs every matmul in float32, and sends the host the ranges of those it would downcast."""

    record: Callable[..., None]

    def downcast(self, equation: Equation, operands: list[Any], decision: Decision) -> jax.Array:
        result, dtype = matmuls.in_float32(equation, operands), self.policy.arithmetic.dtype
        stored_in = dtype if decision.rule in rules.STORED_IN_16_BITS else jnp.float32
        inputs = [Magnitudes.of(x, dtype) for x in operands[:2]]
        record = functools.partial(self.record, decision.names)
        jax.debug.callback(record, *inputs, Magnitudes.of(result, stored_in))
        return result


@dataclasses.dataclass(frozen=True)
class _Switching(Interpreter):
    """Asks the host, at run time, whether to downcast each matmul: one program for all trials."""

    is_downcast: Callable[[tuple[Names, ...]], np.bool_]

    def downcast(self, equation: Equation, operands: list[Any], decision: Decision) -> jax.Array:
        def rounded(*operands: Any) -> jax.Array:
            return Interpreter.downcast(self, equation, list(operands), decision).astype(
                jnp.float32
            )

        def exact(*operands: Any) -> jax.Array:
            return matmuls.in_float32(equation, operands)

        @jax.checkpoint  # or the derivative would save the operands once for each branch
        def either(switch: jax.Array, *operands: Any) -> jax.Array:
            return lax.cond(switch, rounded, exact, *operands)

        ask = functools.partial(self.is_downcast, decision.names)
        return either(jax.pure_callback(ask, jax.ShapeDtypeStruct((), bool)), *operands)


def _cotangents(results: Outcome) -> Outcome:
    """A first result that is a scalar is the loss. Otherwise each element gets a random weight."""
    first = next(iter(results))
    if results[first].ndim == 0:
        return {name: jnp.full_like(x, name == first) for name, x in results.items()}
    key = jax.random.key(0)
    return {
        name: jnp.zeros_like(x) + (jax.random.normal(key, x.shape, x.dtype) if x.ndim else 0)
        for name, x in results.items()
    }


def _check_finite(expected: Outcome) -> None:
    for name, x in expected.items():
        is_masked = False if name.startswith(GRADIENT) or not x.ndim else x == -jnp.inf
        if not (jnp.isfinite(x) | is_masked).all():
            raise ValueError(
                f"T{name[1:]} is not finite in float32 either, so rounding is not the "
                "cause. Look for an inf or a NaN in the weights and the batch; jax.debug_nans on "
                "the function without autocast finds the operation."
            )


class Runs:
    """Runs one traced call in several ways. Each `error` is the distance from its float32 run.

    `reference` is the same call, traced so that no autocast inside it rounds.
    """

    def __init__(self, traced: Traced, reference: Traced, policy: Policy, gradients: bool) -> None:
        self._traced, self._policy = traced, policy._replace(named=True, recompute=False)
        first = traced.first_argument if gradients else ()
        self._moving = {
            f"{GRADIENT}{traced.names[index][0]}": index
            for index in first
            if is_inexact(traced.inputs[index])
        }
        self._downcast: Callable[[Names], bool] = lambda _: True
        self._lock = threading.Lock()  # devices call back from their own threads
        self.ranges: dict[Names, Ranges] = {}
        switching = _Switching(self._policy, self._is_downcast)
        self._switched = _jit(functools.partial(self._outcome, switching, traced))
        in_float32 = _jit(functools.partial(self._in_float32, reference))
        expected = in_float32(traced.inputs, 1.0)
        again = in_float32(traced.inputs, 1.3) if gradients else expected
        jax.effects_barrier()
        _check_finite(expected)
        all_downcast = self._switched(traced.inputs)
        self._judge = Judge(expected, again, all_downcast)
        self.error = self._judge.worst(all_downcast)

    def _record(self, names: tuple[Names, ...], *magnitudes: Magnitudes) -> None:
        left, right, result = jax.tree.map(np.asarray, magnitudes)
        with self._lock:
            seen = [self.ranges.get(names[0], Ranges()), Ranges(left, result), Ranges(right)]
            self.ranges[names[0]] = Ranges.joined(seen)

    def _is_downcast(self, names: tuple[Names, ...]) -> np.bool_:
        return np.bool_(any(map(self._downcast, names)))

    def _results(self, interpreter: Interpreter, traced: Traced, inputs: list[Any]) -> Outcome:
        results = zip(traced.result_paths, interpreter.results(traced._replace(inputs=inputs)))
        return collections.OrderedDict(
            ("the result" if path == "<root>" else f"the result {path}", upcast(x))
            for path, result in results
            if is_inexact(x := jnp.asarray(result))
        )

    def _outcome(
        self, interpreter: Interpreter, traced: Traced, inputs: list[Any], factor: Any = 1.0
    ) -> Outcome:
        """The backward pass is scaled by `factor` and back, which changes only its roundings."""
        if not self._moving:
            return dict(self._results(interpreter, traced, inputs))

        def results_of(moving: Outcome) -> Outcome:
            given = {self._moving[name]: x for name, x in moving.items()}
            return self._results(
                interpreter, traced, [given.get(i, x) for i, x in enumerate(inputs)]
            )

        # In float32, as no `keep` could undo the last rounding of a 16-bit weight's gradient.
        moving = {name: upcast(inputs[index]) for name, index in self._moving.items()}
        results, pull_back = jax.vjp(results_of, moving)
        (gradients,) = pull_back(
            optax.tree.scale(factor, collections.OrderedDict(_cotangents(results)))
        )
        return {**results, **optax.tree.scale(1 / factor, gradients)}

    def _in_float32(self, reference: Traced, inputs: list[Any], factor: Any) -> Outcome:
        watching = _Watching(self._policy._replace(preserve_dtypes=False), self._record)
        watched = dict(self._results(watching, self._traced, inputs))
        if reference is self._traced and not self._moving:
            return watched
        exact = keeping_all(self._policy._replace(lower=Patterns("lower"), named=False))
        return self._outcome(Interpreter(exact), reference, inputs, factor)

    def error_with_downcast(self, downcast: Collection[Names]) -> float:
        """The error with these matmuls downcast, and the others in float32. It compiles nothing."""
        self._downcast = downcast.__contains__
        return self._judge.worst(self._switched(self._traced.inputs)).size

    def error_with_kept(self, patterns: list[str]) -> float:
        """The error of the very program that `autocast` makes with these patterns kept too."""
        keep = self._policy.keep.and_also(patterns)
        interpreter = Interpreter(self._policy._replace(keep=keep, named=False))
        run = _jit(functools.partial(self._outcome, interpreter, self._traced))
        return self._judge.worst(run(self._traced.inputs)).size
