"""The programs that the report compiles. Their number doesn't depend on the model."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._autocast import matmuls
from optax_mp._autocast.arguments import Traced
from optax_mp._autocast.graph import Names
from optax_mp._autocast.interpreter import Interpreter
from optax_mp._autocast.patterns import Patterns
from optax_mp._autocast.plan import Decision
from optax_mp._autocast.rules import Policy, Rule
from optax_mp._core.dtypes import is_inexact, upcast
from optax_mp._core.jaxprs import Equation
from optax_mp._core.platforms import KEEP_ROUNDINGS
from optax_mp._numerics import norms

_jit = functools.partial(jax.jit, compiler_options=KEEP_ROUNDINGS)


class Magnitudes(NamedTuple):
    """Of some values in the float32 run, leaving out zeros."""

    least: Any = math.inf
    greatest: Any = 0.0
    total: Any = 0.0
    count: Any = 0.0
    underflowing: Any = 0.0

    @classmethod
    def of_each_row(cls, x: jax.Array, dtype: Any) -> "Magnitudes":
        """In one reduction, which takes no memory and compiles to one kernel."""
        size = jnp.abs(jnp.atleast_1d(x).astype(jnp.float32))
        is_seen = size > 0
        underflows = is_seen & (size <= float(jnp.finfo(dtype).smallest_subnormal) / 2)
        counts = is_seen.astype(jnp.float32), underflows.astype(jnp.float32)
        terms = [jnp.where(is_seen, size, jnp.inf), size, size, *counts]
        combiners = lax.min, lax.max, lax.add, lax.add, lax.add

        def combined(these: list, those: list) -> list[jax.Array]:
            return [combine(a, b) for combine, a, b in zip(combiners, these, those)]

        return cls(*lax.reduce(terms, list(map(np.float32, cls())), combined, [size.ndim - 1]))

    @classmethod
    def joined(cls, parts: Sequence["Magnitudes"]) -> "Magnitudes":
        least, greatest, *sums = (np.concatenate(x, None, dtype=float) for x in zip(cls(), *parts))
        return cls(float(least.min()), float(greatest.max()), *(float(x.sum()) for x in sums))


class Ranges(NamedTuple):
    inputs: Magnitudes = Magnitudes()
    results: Magnitudes = Magnitudes()

    @classmethod
    def joined(cls, parts: Sequence["Ranges"]) -> "Ranges":
        inputs, results = [x.inputs for x in parts], [x.results for x in parts]
        return cls(Magnitudes.joined(inputs), Magnitudes.joined(results))


@dataclasses.dataclass(frozen=True)
class _Watching(Interpreter):
    """Runs every matmul in float32, and sends the host the ranges of those that it would lower."""

    record: Callable[..., None]

    def lowered(self, equation: Equation, operands: list[Any], decision: Decision) -> jax.Array:
        result, dtype = matmuls.in_float32(equation, operands), self.policy.arithmetic.dtype
        stored_in = jnp.float32 if decision.rule is Rule.BEFORE_A_CHOICE else dtype
        inputs = [Magnitudes.of_each_row(x, dtype) for x in operands[:2]]
        record = functools.partial(self.record, decision.names)
        jax.debug.callback(record, *inputs, Magnitudes.of_each_row(result, stored_in))
        return result


@dataclasses.dataclass(frozen=True)
class _Switching(Interpreter):
    """Asks the host, at run time, whether to lower each matmul: one program for all trials."""

    is_lowered: Callable[[tuple[Names, ...]], np.bool_]

    def lowered(self, equation: Equation, operands: list[Any], decision: Decision) -> jax.Array:
        def rounded(*operands: Any) -> jax.Array:
            return Interpreter.lowered(self, equation, list(operands), decision).astype(jnp.float32)

        def exact(*operands: Any) -> jax.Array:
            return matmuls.in_float32(equation, operands)

        @jax.checkpoint  # or the derivative would save the operands once for each branch
        def either(switch: jax.Array, *operands: Any) -> jax.Array:
            return lax.cond(switch, rounded, exact, *operands)

        ask = functools.partial(self.is_lowered, decision.names)
        return either(jax.pure_callback(ask, jax.ShapeDtypeStruct((), bool)), *operands)


class Outcome(NamedTuple):
    results: list[jax.Array]
    gradients: list[jax.Array]


def _cotangents(results: list[jax.Array]) -> list[jax.Array]:
    """Scalar results are losses. With none, each element gets a fixed random weight."""
    if any(x.ndim == 0 for x in results):
        return [jnp.full_like(x, x.ndim == 0) for x in results]
    key = jax.random.key(0)
    return [jnp.zeros_like(x) + jax.random.normal(key, x.shape, x.dtype) for x in results]


@jax.jit
def _norms(actual: list[jax.Array], expected: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    gaps = [a - b for a, b in zip(actual, expected)]
    return norms.global_norm(gaps).value, norms.global_norm(expected).value


def _distance(actual: list[jax.Array], expected: list[jax.Array]) -> float:
    gap, size = map(float, _norms(actual, expected)) if expected else (0.0, 0.0)
    if gap == 0:
        return 0.0
    return gap / size if math.isfinite(gap) and size else math.inf


class Runs:
    """Runs one traced call in several ways. Each `error` is the distance from its float32 run."""

    def __init__(self, traced: Traced, policy: Policy, gradients: bool) -> None:
        self._traced, self._policy = traced, policy._replace(named=True, recompute=False)
        first = traced.first_argument if gradients else ()
        self._moving = [index for index in first if is_inexact(traced.inputs[index])]
        self._lowered: Collection[Names] = ()
        self._lock = threading.Lock()  # devices call back from their own threads
        self.ranges: dict[Names, Ranges] = {}
        self._switched = _jit(
            functools.partial(self._outcome, _Switching(self._policy, self._is_lowered))
        )
        self.expected = _jit(self._in_float32)(traced.inputs)
        jax.effects_barrier()

    def _record(self, names: tuple[Names, ...], *magnitudes: Magnitudes) -> None:
        left, right, result = jax.tree.map(np.asarray, magnitudes)
        with self._lock:
            seen = [self.ranges.get(names[0], Ranges()), Ranges(left, result), Ranges(right)]
            self.ranges[names[0]] = Ranges.joined(seen)

    def _is_lowered(self, names: tuple[Names, ...]) -> np.bool_:
        return np.bool_(any(x in self._lowered for x in names))

    def _results(self, interpreter: Interpreter, inputs: list[Any]) -> list[jax.Array]:
        results = interpreter.results(self._traced._replace(inputs=inputs))
        return [
            upcast(x) for x in map(jnp.asarray, results[: self._traced.results]) if is_inexact(x)
        ]

    def _outcome(self, interpreter: Interpreter, inputs: list[Any]) -> Outcome:
        if not self._moving:
            return Outcome(self._results(interpreter, inputs), [])

        def results_of(moving: list[jax.Array]) -> list[jax.Array]:
            given = dict(zip(self._moving, moving))
            return self._results(interpreter, [given.get(i, x) for i, x in enumerate(inputs)])

        # In float32, as no `keep` could undo the last rounding of a 16-bit weight's gradient.
        results, pull_back = jax.vjp(results_of, [upcast(inputs[i]) for i in self._moving])
        return Outcome(results, *pull_back(_cotangents(results)))

    def _in_float32(self, inputs: list[Any]) -> Outcome:
        policy = self._policy._replace(preserve_dtypes=False)
        results = self._results(_Watching(policy, self._record), inputs)
        if not self._moving:
            return Outcome(results, [])
        all_kept = Interpreter(policy._replace(keep=Patterns("keep", function=lambda _: True)))
        return Outcome(results, self._outcome(all_kept, inputs).gradients)

    def _error(self, outcome: Outcome) -> float:
        return max(map(_distance, outcome, self.expected))

    def error_with_lowered(self, lowered: Collection[Names]) -> float:
        """With the others in float32. It compiles nothing after the first call."""
        self._lowered = lowered
        return self._error(jax.block_until_ready(self._switched(self._traced.inputs)))

    def error_with_kept(self, patterns: list[str]) -> float:
        """Of the very program that `autocast` makes with these patterns added."""
        keep = self._policy.keep.and_also(patterns)
        interpreter = Interpreter(self._policy._replace(keep=keep, named=False))
        return self._error(_jit(functools.partial(self._outcome, interpreter))(self._traced.inputs))
