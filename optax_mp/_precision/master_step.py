"""Running an optimizer on float32 masters of 16-bit weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._chains import protocol, routes
from optax_mp._chains.enclosing import Surroundings
from optax_mp._chains.protocol import Norms, Step, typed_like
from optax_mp._core import chain_states, checks, search
from optax_mp._core.dtypes import is_low_precision, upcast
from optax_mp._core.fields import as_tree_field
from optax_mp._core.sharding import placed_like
from optax_mp._core.state_arrays import Kind, Role, StateArray, each_leaf
from optax_mp._core.trees import Leaves, PyTree, by_path, mirror, path_id, replace
from optax_mp._core.updates import as_updates, select, trainable, upcast_leaves
from optax_mp._core.warn import quietly
from optax_mp._formats.masters import FORMATS, Kept, MasterFormat, read
from optax_mp._numerics.noise import salt, salted
from optax_mp._precision import starting, validation
from optax_mp._precision.skipping import Stages, step_if
from optax_mp._programs.dataflow import Flow

Flag = jax.Array | None
# From the flag of `Stages.move`: the gradients for `inner`, and what has been measured of them.
GradientsFn = Callable[[Flag], tuple[Leaves, Norms]]


class MasterState(NamedTuple):
    """The state of `fp32_master`, and the part of `mixed_precision`'s that a skip freezes."""

    masters: PyTree
    inner_state: PyTree
    rounding_count: jax.Array | None  # the steps taken, if weights are rounded stochastically

    def kind(self) -> Kind:
        return Kind.MASTERS

    def holdings(self) -> list[StateArray]:
        return each_leaf(Role.MASTER, self.masters)


class _Moved(NamedTuple):
    masters: Leaves  # of the 16-bit leaves
    direct_updates: Leaves  # of the leaves that need no master
    inner_state: PyTree


class _Written(NamedTuple):
    weights: Leaves
    kept: dict[str, Kept]
    direct_updates: Leaves
    inner_state: PyTree


@functools.partial(jax.jit, static_argnums=0)
def _move(
    storage: MasterFormat,
    weight: jax.Array,
    kept: Kept,
    master: jax.Array,
    update: jax.Array,
    key: jax.Array | None,
    run: Flag,
) -> jax.Array:
    master = master + placed_like(update.astype(master.dtype), master)
    master = storage.reachable(weight, master, key)
    # With nothing kept, it is enough that `_difference` drops a step that doesn't count.
    return master if kept is None else select(run, master, storage.unmoved(weight, kept))


@functools.partial(jax.jit, static_argnums=0)
def _write(
    storage: MasterFormat, weight: jax.Array, kept: Kept, master: jax.Array, ran: Flag
) -> tuple[jax.Array, Kept]:
    rounded, kept = storage.write(master, weight.dtype, kept, ran)
    return placed_like(rounded.astype(weight.dtype), weight), kept


@jax.jit
def _difference(weight: jax.Array, new_weight: jax.Array, ran: Flag) -> jax.Array:
    """The float32 update that takes `weight` to `new_weight`.

    Adding -0.0 changes no weight, whereas adding 0.0 would turn a -0.0 into 0.0.
    """
    start = upcast(weight)
    difference = -(start - new_weight.astype(start.dtype))
    # One comparison for both: no weight moves if the step didn't run, and never an infinite one.
    return jnp.where(jnp.abs(start) < select(ran, jnp.inf, 0.0), difference, -0.0)


@dataclasses.dataclass
class _MasterUpdate:
    """One call of `Masters.update`, as the stages of `step_if`."""

    owner: "Masters"
    gradients: GradientsFn
    extra: dict[str, Any]
    state: MasterState
    params: PyTree

    def __post_init__(self) -> None:
        self.weights = trainable(self.params)
        self.formats = self.owner.formats(self.weights)
        kept = by_path(self.state.masters)
        self.kept = {path: kept.get(path) for path in self.formats}
        count = self.state.rounding_count
        self.key: Any = None if count is None else salt(self.owner.seed, count)

    def move(self, run: Flag) -> _Moved:
        masters = self.weights | {
            path: read(storage, self.weights[path], self.kept[path])
            for path, storage in self.formats.items()
        }
        updates, inner_state = self._run_inner(masters, run)
        moved, direct_updates = {}, {}
        for path, weight in self.weights.items():
            storage, update = self.formats.get(path), updates.get(path)
            if storage is None:
                still = -jnp.zeros_like(weight)
                step = still if update is None else typed_like(update, weight)
                direct_updates[path] = select(run, step, still)
            elif update is None:
                moved[path] = storage.unmoved(weight, self.kept[path])
            else:
                key = salted(self.key, path_id(path)) if storage.needs_noise else None
                moved[path] = _move(
                    storage, weight, self.kept[path], masters[path], update, key, run
                )
        return _Moved(moved, direct_updates, inner_state)

    def _run_inner(self, masters: Leaves, run: Flag) -> tuple[Leaves, PyTree]:
        grads, norms = self.gradients(run)
        grads = {path: placed_like(x, masters[path]) for path, x in grads.items()}
        old = self.state.inner_state
        trees = mirror(self.params, grads), old, mirror(self.params, masters)
        step = Step(*trees, self.extra, run, norms, self.key)
        updates, new, _ = protocol.run(self.owner.inner.update, step)
        return trainable(updates), jax.tree.map(typed_like, new, old)

    def _no_direct_updates(self) -> Leaves:
        return {p: -jnp.zeros_like(x) for p, x in self.weights.items() if p not in self.formats}

    def unmoved(self) -> _Moved:
        masters = {
            p: storage.unmoved(self.weights[p], self.kept[p]) for p, storage in self.formats.items()
        }
        return _Moved(masters, self._no_direct_updates(), self.state.inner_state)

    def write(self, moved: _Moved, ran: Flag) -> _Written:
        weights, kept = {}, {}
        for path, storage in self.formats.items():
            stored = self.weights[path], self.kept[path]
            weights[path], kept[path] = _write(storage, *stored, moved.masters[path], ran)
        return _Written(weights, kept, moved.direct_updates, moved.inner_state)

    def unwritten(self) -> _Written:
        weights = {path: self.weights[path] for path in self.formats}
        return _Written(weights, self.kept, self._no_direct_updates(), self.state.inner_state)


class Masters(NamedTuple):
    """`inner` on the masters of the parameters: what the two wrappers share."""

    who: str
    inner: optax.GradientTransformationExtraArgs
    mode: str = "full"
    seed: Any = 0

    def formats(self, weights: Leaves) -> dict[str, MasterFormat]:
        """The format of each leaf that needs a master."""
        low_precision = {path: x for path, x in weights.items() if is_low_precision(x)}
        validation.refuse_8_bit_weights(low_precision)
        return {path: FORMATS[self.mode].for_dtype(x.dtype) for path, x in low_precision.items()}

    def init(self, params: PyTree) -> MasterState:
        weights = trainable(params)
        kept = {
            path: storage.start(weights[path])
            for path, storage in self.formats(weights).items()
            if storage.kept_dtype is not None
        }
        exact = {path: starting.first_master(path, x) for path, x in weights.items()}
        inner_state = self.inner.init(mirror(params, exact))
        if search.find(inner_state, MasterState):
            raise ValueError(
                f"The optimizer inside {self.who} already keeps masters, and would see float32 "
                "weights only. Use one wrapper: mixed_precision includes fp32_master."
            )
        validation.check_inner(self.who, inner_state)
        count = jnp.zeros((), jnp.int32) if FORMATS[self.mode].needs_noise else None
        return MasterState(as_tree_field(params, kept), inner_state, count)

    def checked(self, grads: PyTree, state: MasterState, params: PyTree) -> Leaves:
        """The trainable gradients, once it is clear that the three arguments belong together."""
        checks.state_type(self.who, state, MasterState)
        weights = trainable(checks.required_params(self.who, params))
        counts_steps = state.rounding_count is not None
        validation.check_masters(
            self.mode, self.formats(weights), weights, state.masters, counts_steps
        )
        leaves = trainable(grads)
        checks.gradients_fit(leaves, weights)
        return leaves

    def frozen(self, state: MasterState, params: PyTree, extra: dict[str, Any]) -> set[str]:
        """The paths of the gradients on which neither an update nor the new state depends."""
        if not chain_states.has_stateless_groups(state.inner_state):
            return set()

        def results(grads: Leaves) -> list[Any]:
            masters = mirror(params, upcast_leaves(params))
            step = Step(mirror(params, upcast_leaves(grads)), state.inner_state, masters, extra)
            return jax.tree.leaves(protocol.run(self.inner.update, step)[:2])

        with quietly():  # the real call gives the warnings
            flow = Flow(results, trainable(params))
        return flow.inputs.keys() - flow.inputs_behind(*flow.results.values())

    def update(
        self,
        gradients: GradientsFn,
        extra: dict[str, Any],
        state: MasterState,
        params: PyTree,
        run: Flag = None,
        seldom: bool = False,
    ) -> tuple[PyTree, MasterState]:
        """One step, or none where `run` is false.

        `gradients` is called inside the step, where XLA fuses the unscaling into the optimizer.
        """
        step = _MasterUpdate(self, gradients, extra, state, params)
        stages = Stages(step.move, step.unmoved, step.write, step.unwritten)
        written: _Written = step_if(run, stages, seldom=seldom)
        updates = written.direct_updates | {
            path: _difference(step.weights[path], new, run) for path, new in written.weights.items()
        }
        count = state.rounding_count
        if count is not None:
            count = select(run, count + np.int32(1), count)
        state = MasterState(replace(state.masters, written.kept), written.inner_state, count)
        return as_updates(params, updates), state


def for_the_branches(updates: PyTree, params: PyTree, around: Surroundings) -> PyTree:
    """The updates in the gradients' dtypes, if a combinator around the wrapper has another branch
    that returns zeros like those.

    The difference of two 16-bit weights is exact in 16 bits, unless the step halves or doubles the
    weight. If it then misses the rounded master, the master follows the weight.
    """
    narrowed = {}
    for factory, zeros in around.zeros_of_other_branches():
        weights, steps = trainable(params), trainable(updates)
        for path, grad in trainable(zeros).items():
            if path in weights and is_low_precision(grad):
                validation.check_branch_dtype(factory, path, grad, weights[path])
                narrowed[path] = steps[path].astype(grad.dtype)
    return replace(updates, narrowed) if narrowed else updates


@dataclasses.dataclass(frozen=True, eq=False)
class _Fp32Master:
    """The `update` of `fp32_master`."""

    masters: Masters

    def unread(self, state: MasterState, params: PyTree, extra: dict[str, Any]) -> set[str]:
        return self.masters.frozen(state, params, extra)

    def __call__(
        self, grads: PyTree, state: MasterState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, MasterState]:
        leaves = self.masters.checked(grads, state, params)
        routes.checked(around := Surroundings(state))
        leaves = {path: upcast(x) for path, x in leaves.items()}
        overflowed = around.required_overflow()
        state = validation.in_its_dtypes(state, self.masters.init, params)

        def gradients(run: Flag) -> tuple[Leaves, Norms]:
            return {path: select(run, x, 0) for path, x in leaves.items()}, Norms()

        run = None if overflowed is None else ~overflowed
        updates, state = self.masters.update(gradients, extra, state, params, run)
        return for_the_branches(updates, params, around), state


def fp32_master(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on float32 master copies of the 16-bit weights.

    The updates are float32 differences, with which `optax.apply_updates` lands on the rounded
    masters. Put it last in a chain: a later transformation would change updates that the masters
    have already taken. It skips a step only when a `dynamic_loss_scale` before it in an
    `optax.chain` overflows, and then exactly.

    Args:
        inner: The optimizer. It sees float32 gradients and weights.

    Returns:
        An optax gradient transformation, whose state is a `MasterState`. It needs the parameters.

    References:
        Micikevicius et al., Mixed Precision Training, 2018: <https://arxiv.org/abs/1710.03740>

    Examples:
        >>> tx, weights = omp.fp32_master(optax.sgd(2**-10)), jnp.ones(1, jnp.bfloat16)
        >>> updates, state = tx.update(weights, tx.init(weights), weights)
        >>> print(optax.apply_updates(weights, updates), state.masters)
        [1] [0.99902344]
    """
    masters = Masters("fp32_master", checks.transformation("inner", inner))
    return optax.GradientTransformationExtraArgs(masters.init, _Fp32Master(masters))
