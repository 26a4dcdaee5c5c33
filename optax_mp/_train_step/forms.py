"""The step with some remedies: as a function, and as the code that a user would write."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._autocast.transform import autocast
from optax_mp._blockwise import stretches
from optax_mp._blockwise.transform import blockwise
from optax_mp._core.dtypes import is_inexact
from optax_mp._core.trees import PyTree, by_path, map_named
from optax_mp._in_backward.transform import step_in_backward
from optax_mp._programs import costs
from optax_mp._programs.graph import Call
from optax_mp._state.gradients import value_and_grad
from optax_mp._train_step import checkpoints
from optax_mp._train_step.arguments import only_arrays

Remedies = tuple[str, ...]
# What each multiplies a step's time by, roughly. Only the order of the products matters.
_SLOWDOWNS = {"checkpoint": 1.3, "blockwise": 1.1, "offload": 1.2, "step_in_backward": 1.6}


def dtype_for(params: PyTree) -> Any:
    found = {getattr(x, "dtype", None) for x in jax.tree.leaves(params)}
    if not any(x is not None and jnp.issubdtype(x, jnp.inexact) for x in found):
        raise TypeError(
            f"train_step got a {type(params).__name__} with no floating-point array as params. "
            "Call step(params, state, *batch)."
        )
    if {jnp.dtype(jnp.float16), jnp.dtype(jnp.bfloat16)} <= found:
        raise TypeError(
            "train_step computes in the weights' dtype, but some are float16 and some bfloat16. "
            "Give them one, with optax_mp.cast."
        )
    return jnp.dtype(jnp.float16 if jnp.dtype(jnp.float16) in found else jnp.bfloat16)


class Forms(NamedTuple):
    loss: Callable
    tx: optax.GradientTransformationExtraArgs
    has_aux: bool
    attention: Callable | str | None
    dtype: Any
    max_bytes: int  # of a block
    loss_keywords: tuple[str, ...] = ()
    passes_value: bool = False  # whether the optimizer needs the loss

    def _of_blockwise(self, remedies: Remedies) -> dict[str, Any]:
        options: dict[str, Any] = {} if self.attention is None else {"attention": self.attention}
        options |= {"offload": True} if "offload" in remedies else {}
        if "blockwise" in remedies:
            return {"max_bytes": self.max_bytes} | options
        return options and {"max_bytes": math.inf} | options

    def as_at_init(self, params: PyTree, state: PyTree) -> PyTree:
        """A model's state may have been made from all its leaves, or from its arrays alone."""
        outline: Callable[[PyTree], object] = jax.tree.structure
        arrays = only_arrays(params)
        if outline(arrays) == outline(params):
            return params
        return arrays if outline(jax.eval_shape(self.tx.init, arrays)) == outline(state) else params

    def update(
        self, grads: PyTree, state: PyTree, params: PyTree, value: Any, extra: dict[str, Any]
    ) -> tuple[PyTree, PyTree]:
        needed = {"value": value} if self.passes_value else {}
        return self.tx.update(grads, state, self.as_at_init(params, state), **needed | extra)

    def step(self, remedies: Remedies) -> Callable:
        loss = checkpoints.checkpointed(self.loss) if "checkpoint" in remedies else self.loss
        if options := self._of_blockwise(remedies):
            loss = blockwise(loss, **options)

        def step(params: PyTree, state: PyTree, batch: tuple, keywords: dict) -> tuple:
            gradient = value_and_grad(autocast(loss, self.dtype), state, has_aux=self.has_aux)
            extra = dict(keywords)
            own = {name: extra.pop(name) for name in self.loss_keywords}
            value, grads = gradient(params, *batch, **own)
            scalar = value[0] if self.has_aux else value
            updates, state = self.update(grads, state, params, scalar, extra)
            steps = by_path(updates)
            return map_named(lambda path, x: _applied(x, steps.get(path)), params), state, value

        return step_in_backward(step) if "step_in_backward" in remedies else step

    def code(self, remedies: Remedies, scans: Sequence[str]) -> str:
        lines = [f"# with jax.checkpoint around the body of the scan at {x}" for x in scans]
        lines = lines if "checkpoint" in remedies else []
        if options := self._of_blockwise(remedies):
            shown = {"max_bytes": "math.inf"} if options["max_bytes"] == math.inf else {}
            shown |= {"attention": "kernel"} if callable(self.attention) else {}
            arguments = ", ".join(f"{k}={shown.get(k, repr(x))}" for k, x in options.items())
            lines.append(f"loss = omp.blockwise(loss, {arguments})")
        lines += [f"loss = omp.autocast(loss, jnp.{self.dtype})", "@jax.jit(donate_argnums=(0, 1))"]
        lines += ["@omp.step_in_backward"] * ("step_in_backward" in remedies)
        aux = ", has_aux=True" * self.has_aux
        named = "".join(f", {name}" for name in self.loss_keywords)
        passed = "".join(f", {name}={name}" for name in self.loss_keywords)
        value = f", value=value{'[0]' * self.has_aux}" * self.passes_value
        lines += [
            f"def step(params, state, *batch{named}, **extra):",
            f"    value, grads = omp.value_and_grad(loss, state{aux})(params, *batch{passed})",
            f"    updates, state = tx.update(grads, state, params{value}, **extra)",
            "    return optax.apply_updates(params, updates), state, value",
        ]
        return "\n".join(lines)

    def ladder(self, loss: Call, has_a_host: bool) -> list[Remedies]:
        """The sets of remedies that would change this loss, the fastest first."""
        nodes = list(loss.walk())
        matmuls = (x.results[0] for x in nodes if stretches.is_matmul(x))
        applies = {
            "checkpoint": any(map(checkpoints.lacks_one, nodes)),
            "blockwise": any(costs.bytes_on_a_device(x) > self.max_bytes for x in matmuls),
            "offload": has_a_host,
            "step_in_backward": True,
        }
        names = [name for name in _SLOWDOWNS if applies[name]]
        sets = (x for n in range(len(names) + 1) for x in itertools.combinations(names, n))
        has_checkpoints = any(x.kind == "checkpoint" for x in nodes)
        usable = (x for x in sets if has_checkpoints or "checkpoint" in x or "offload" not in x)
        return sorted(usable, key=lambda x: math.prod(map(_SLOWDOWNS.__getitem__, x)))


def _applied(weight: Any, update: Any) -> Any:
    return (
        weight if update is None or not is_inexact(weight) else optax.apply_updates(weight, update)
    )
