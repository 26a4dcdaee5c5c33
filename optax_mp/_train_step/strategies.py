"""A strategy is a set of remedies.

This builds its step, as a function and as the code that a user would write.
"""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._autocast.transform import autocast
from optax_mp._blockwise import regions
from optax_mp._blockwise.transform import blockwise
from optax_mp._core import checks
from optax_mp._core.dtypes import is_inexact
from optax_mp._core.trees import PyTree, by_path, map_named
from optax_mp._in_backward.transform import step_in_backward
from optax_mp._programs import costs, jaxprs
from optax_mp._programs.graph import Call
from optax_mp._saving.choosing import Choice
from optax_mp._saving.transform import saving
from optax_mp._state.gradients import value_and_grad
from optax_mp._train_step import checkpoints, model_state
from optax_mp._train_step.arguments import only_arrays
from optax_mp._train_step.loops import Loop

Remedies = tuple[str, ...]
# What each multiplied the time of an 8B Llama's step by, on an H100.
_SLOWDOWNS = {"checkpoint": 1.17, "blockwise": 1.03, "offload": 1.13, "step_in_backward": 1.71}
# That of blocks is for logits. Every layer's blocks would run again at least once, and more often
# under a norm over the batch, so where the layers are what is large, a checkpoint is cheaper.
_SLOWDOWN_OF_LAYERS_IN_BLOCKS = 4 / 3
_LARGE_SIDE = 2048


class Strategy(NamedTuple):
    remedies: Remedies
    saved_bytes: float | None = None  # for `save_matmuls`; None leaves the checkpoints as they are


def dtype_for(params: PyTree, frozen: PyTree) -> Any:
    found = {x.dtype for x in jax.tree.leaves((params, frozen)) if is_inexact(x)}
    if not any(map(is_inexact, jax.tree.leaves(params))):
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


def has_large_matmuls(loss: Call) -> bool:
    """Whether large matmuls are most of the loss's arithmetic."""
    matmuls = [x for x in loss.walk() if x.name in jaxprs.MATMULS]
    # An attention's have batch axes, and mostly go to a kernel.
    sides = [(x.site.trips, y) for x in matmuls if (y := jaxprs.dimensions(x.equation)).batch == 1]
    large = sum(trips * x.operations for trips, x in sides if min(x[1:]) >= _LARGE_SIDE)
    return 2 * large > sum(trips * x.operations for trips, x in sides)


def _has_large_layers(loss: Call, block_bytes: int) -> bool:
    """Whether unrolled layers with results larger than a block have a third of the arithmetic."""
    matmuls = [(x, jaxprs.dimensions(x.equation)) for x in loss.nodes if x.name == "dot_general"]
    # The last one makes the logits, and those with batch axes are an attention's.
    layers = [(x.results[0], size.operations) for x, size in matmuls[:-1] if size.batch == 1]
    large = sum(count for x, count in layers if costs.bytes_on_a_device(x) > block_bytes)
    return 3 * large > sum(size.operations for _, size in matmuls)


class StepBuilder(NamedTuple):
    loss: Callable
    loop: Loop
    has_aux: bool
    attention: Callable | str | None
    options: dict[str, Any]  # the other keywords of `autocast`
    dtype: Any
    block_bytes: int  # `blockwise`'s max_bytes
    loss_keywords: tuple[str, ...] = ()
    passes_value: bool = False  # whether the optimizer needs the loss
    is_for_a_gpu: bool = False
    has_large_matmuls: bool = False

    @property
    def tx(self) -> optax.GradientTransformationExtraArgs:
        return checks.transformation("tx", self.loop.tx)

    def _options(self, remedies: Remedies) -> tuple[dict[str, Any], dict[str, Any]]:
        """The options of `blockwise`, or none if it isn't needed, and those of `autocast`."""
        of_blockwise: dict[str, Any] = {}
        of_autocast = dict(self.options)
        if "blockwise" in remedies or "offload" in remedies:
            of_blockwise["max_bytes"] = self.block_bytes if "blockwise" in remedies else math.inf
        if self.attention is not None:
            (of_blockwise or of_autocast)["attention"] = self.attention
        return of_blockwise | ({"offload": True} if "offload" in remedies else {}), of_autocast

    def compiler_options(self, strategy: Strategy) -> dict[str, Any] | None:
        """The options for XLA on a GPU, but for those that the user has set in XLA_FLAGS."""
        options: dict[str, Any] = {}
        if self.has_large_matmuls:
            # cuBLAS beats XLA's Triton kernels on them, even those that its tuning prefers.
            options["xla_gpu_enable_triton_gemm"] = False
        if strategy.saved_bytes:
            # Near the device's size, XLA would compute again what was just saved, up to three
            # times, and gain little: it misjudges loops. The plan has checked the peak itself.
            options["xla_disable_hlo_passes"] = "rematerialization"
        flags = os.environ.get("XLA_FLAGS", "")
        return {k: x for k, x in options.items() if self.is_for_a_gpu and k not in flags} or None

    def as_at_init(self, params: PyTree, state: PyTree) -> PyTree:
        """The weights as `tx.init` saw them.

        A model's state may have been made from all its leaves, or from its arrays alone.
        """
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

    def step(self, strategy: Strategy, tell: Callable[[Choice], None] = lambda _: None) -> Callable:
        remedies, (of_blockwise, of_autocast) = strategy.remedies, self._options(strategy.remedies)
        loss = self.loop.loss(self.loss, self.has_aux)
        loss = checkpoints.checkpointed(loss) if "checkpoint" in remedies else loss
        loss = blockwise(loss, **of_blockwise) if of_blockwise else loss
        loss = autocast(loss, self.dtype, **of_autocast)
        loss = loss if strategy.saved_bytes is None else saving(loss, strategy.saved_bytes, tell)

        def step(params: PyTree, state: PyTree, old: PyTree, batch: tuple, keywords: dict) -> tuple:
            """It also returns the model state's changes, by path, and the loss's result."""
            gradient = value_and_grad(loss, state, has_aux=self.has_aux or self.loop.is_mutable)
            extra = dict(keywords)
            own = {name: extra.pop(name) for name in self.loss_keywords}
            if self.loop.is_mutable:
                (_, (value, changes)), grads = gradient(params, old, *batch, **own)
            else:
                (value, grads), changes = gradient(params, *batch, **own), {}
            scalar = value[0] if self.has_aux else value
            updates, state = self.update(grads, state, params, scalar, extra)
            steps = by_path(updates)
            params = map_named(lambda path, x: _applied(x, steps.get(path)), params)
            changes = model_state.settled(changes, old, state, self.loop.is_statistic)
            return params, state, changes, value

        return step_in_backward(step) if "step_in_backward" in remedies else step

    def code(self, strategy: Strategy, checkpointed: Sequence[str]) -> str:
        remedies, (of_blockwise, of_autocast) = strategy.remedies, self._options(strategy.remedies)
        lines = [f"# with jax.checkpoint around {x}" for x in checkpointed]
        lines = lines if "checkpoint" in remedies else []
        if of_blockwise:
            lines.append(f"loss = omp.blockwise(loss{_as_keywords(of_blockwise)})")
        lines.append(f"loss = omp.autocast(loss, jnp.{self.dtype}{_as_keywords(of_autocast)})")
        if strategy.saved_bytes is not None:
            limit = {"max_bytes": strategy.saved_bytes} if strategy.saved_bytes < math.inf else {}
            lines.append(f"loss = omp.save_matmuls(loss{_as_keywords(limit)})")
        lines.append(self.loop.decorator(self.compiler_options(strategy)))
        lines += ["@omp.step_in_backward"] * ("step_in_backward" in remedies)
        lines += self.loop.code(self.has_aux, self.loss_keywords, self.passes_value)
        return "\n".join(lines)

    def candidates(self, loss: Call, has_a_host: bool) -> list[Remedies]:
        """The sets of remedies that would change this loss, the fastest first."""
        nodes = list(loss.walk())
        matmuls = (x.results[0] for x in nodes if regions.is_matmul(x))
        applies = {
            "checkpoint": bool(checkpoints.places(loss)),
            "blockwise": any(costs.bytes_on_a_device(x) > self.block_bytes for x in matmuls),
            "offload": has_a_host,
            "step_in_backward": True,
        }
        names = [name for name in _SLOWDOWNS if applies[name]]
        sets = (x for n in range(len(names) + 1) for x in itertools.combinations(names, n))
        has_checkpoints = any(x.kind == "checkpoint" for x in nodes)
        usable = (x for x in sets if has_checkpoints or "checkpoint" in x or "offload" not in x)
        slowdowns = dict(_SLOWDOWNS)
        if _has_large_layers(loss, self.block_bytes):
            slowdowns["blockwise"] = _SLOWDOWN_OF_LAYERS_IN_BLOCKS
        return sorted(usable, key=lambda x: math.prod(map(slowdowns.__getitem__, x)))


def _as_keywords(options: dict[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        if name == "reduce_dtype":
            return f"jnp.{jnp.dtype(value)}"
        if callable(value):  # the reader has to put it there
            return "kernel" if name == "attention" else name
        return "math.inf" if value == math.inf else repr(value)

    return "".join(f", {name}={shown(name, value)}" for name, value in options.items())


def _applied(weight: Any, update: Any) -> Any:
    return (
        weight if update is None or not is_inexact(weight) else optax.apply_updates(weight, update)
    )
