"""Muon's transformations: momentum, orthogonalization and the shape factor."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._chains import following
from optax_mp._chains.protocol import Result, Step
from optax_mp._core import checks
from optax_mp._core.checks import Number
from optax_mp._core.dtypes import multiply, real_dtype
from optax_mp._core.fields import as_field, field_entries, unboxed
from optax_mp._core.sharding import placed_like, zeros_beside
from optax_mp._core.state_arrays import Kind, Plain, Role, StateArray, each_leaf
from optax_mp._core.trees import Leaves, PyTree
from optax_mp._core.updates import as_updates, select, trainable, upcast_leaves
from optax_mp._formats.moment_format import MomentumFormat
from optax_mp._formats.moments import MomentsSpec, chosen_for_momentum
from optax_mp._formats.momentum_store import Momenta
from optax_mp._numerics.iteration import Coefficients, Iteration
from optax_mp._numerics.matrix_axes import MatrixAxes
from optax_mp._numerics.newton_schulz import orthogonalize_all
from optax_mp._numerics.norms import safe_sqrt
from optax_mp._optimizers.muon import orientation
from optax_mp._optimizers.muon.orientation import last_two
from optax_mp._optimizers.muon.pieces import Pieces

SHAPE_FACTORS: dict[str, Callable[[int, int], float]] = {
    "spectral": lambda inputs, outputs: math.sqrt(max(1, outputs / inputs)),
    "match_adamw": lambda inputs, outputs: 0.2 * math.sqrt(max(inputs, outputs)),
}
_UNIT_DECAY = 0.95


class MuonState(NamedTuple):
    """The state of `scale_by_muon`. The last two fields are dictionaries by path, or None."""

    muon_count: jax.Array
    momenta: PyTree
    momentum_scales: Any  # of the leaves whose momentum is in 8 bits
    unit_moments: Any  # NorMuon's

    def kind(self) -> Kind:
        return Kind.DIRECTION

    def holdings(self) -> list[StateArray]:
        units = each_leaf(Role.MOMENT, field_entries(self.unit_moments))
        return Momenta(self.momenta, self.momentum_scales).holdings() + units

    def to_plain(self, weights: Leaves) -> Plain:
        momenta = Momenta(self.momenta, self.momentum_scales)
        return Plain(unboxed(self.muon_count), momenta.decoded())

    def from_plain(self, weights: Leaves, plain: Plain) -> "MuonState":
        momenta = Momenta(self.momenta, self.momentum_scales).with_decoded(plain.leaves)
        return MuonState(plain.steps, *momenta, self.unit_moments)


def _last_two(leaves: Leaves) -> dict[str, Pieces]:
    return {path: Pieces(MatrixAxes.last_two(x.ndim)) for path, x in leaves.items() if x.ndim >= 2}


def _unit_zeros(x: jax.Array, matrix_axes: MatrixAxes) -> jax.Array:
    shape = tuple(1 if axis in matrix_axes.inputs else size for axis, size in enumerate(x.shape))
    return zeros_beside(x, shape, real_dtype(x.dtype))


def _heavy_ball(
    momentum: Number, buffer: jax.Array, grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    buffer = multiply(buffer, momentum) + grad
    return buffer, buffer


def _nesterov(momentum: Number, buffer: jax.Array, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    buffer = multiply(buffer, momentum) + grad
    return buffer, grad + multiply(buffer, momentum)


@functools.partial(jax.jit, static_argnums=2)
def _equalize_units(
    x: jax.Array, moment: jax.Array, matrix_axes: MatrixAxes
) -> tuple[jax.Array, jax.Array]:
    """NorMuon: divides each output unit by its running RMS, and restores each matrix's norm."""
    power = jnp.mean(jnp.real(x * jnp.conj(x)), matrix_axes.inputs, keepdims=True)
    moment = placed_like(_UNIT_DECAY * moment + (1 - _UNIT_DECAY) * power, moment)
    weight = 1 / jnp.maximum(moment, 1e-16)
    before, after = (p.sum(matrix_axes.outputs, keepdims=True) for p in (power, power * weight))
    return multiply(x, safe_sqrt(weight * before / jnp.where(after > 0, after, 1))), moment


@functools.partial(jax.jit, static_argnums=(2, 3))
def _scaled(x: jax.Array, grad: jax.Array, matrix_axes: MatrixAxes, scale: str) -> jax.Array:
    """Each matrix times its shape factor, or zero if it got no gradient, as an idle expert does.

    Orthogonalizing ignores the momentum's size, so that one would take full steps as it fades.
    """
    has_gradient = (grad != 0).any(matrix_axes.inputs + matrix_axes.outputs, keepdims=True)
    factor = SHAPE_FACTORS[scale](*matrix_axes.sizes(x.shape)[1:])
    return jnp.where(
        placed_like(jnp.broadcast_to(has_gradient, x.shape), x), multiply(x, factor), 0
    )


class MuonRule(NamedTuple):
    """The checked arguments of `scale_by_muon`."""

    momentum: Any
    nesterov: bool
    scale: str
    normuon: bool
    moments: MomentumFormat
    iteration: Iteration

    @classmethod
    def checked(
        cls,
        momentum: Number,
        nesterov: bool,
        scale: str,
        normuon: bool,
        moments: MomentsSpec,
        iteration: Iteration,
    ) -> "MuonRule":
        momentum = checks.decay_rate("momentum", momentum)
        scale = checks.choice("scale", scale, SHAPE_FACTORS)
        storage = chosen_for_momentum("Muon", moments)
        return cls(momentum, nesterov, scale, bool(normuon), storage, iteration)

    def transformation(
        self, pieces_of: Callable[[Leaves], dict[str, Pieces]]
    ) -> optax.GradientTransformationExtraArgs:
        def init(params: PyTree) -> MuonState:
            leaves = trainable(params)
            matrices, units = pieces_of(leaves).items(), None
            if self.normuon:
                units = as_field({p: _unit_zeros(leaves[p], x.matrix_axes) for p, x in matrices})
            return MuonState(jnp.zeros((), jnp.int32), *Momenta.zeros(params, self.moments), units)

        def update(step: Step) -> Result:
            grads, state, params = step.grads, step.state, step.params
            checks.state_type("scale_by_muon", state, MuonState)
            checks.has_masters("scale_by_muon", params)
            if (state.unit_moments is not None) != self.normuon:
                raise ValueError(
                    f"The state was made with other moments or normuon. {checks.OTHER_TREE}"
                )
            leaves = trainable(grads)
            rule = _nesterov if self.nesterov else _heavy_ball
            directions, momenta = Momenta(state.momenta, state.momentum_scales).step(
                "Muon", self.moments, rule, self.momentum, leaves, state.muon_count, step.counts
            )
            steps, units = self._steps(
                directions, leaves, pieces_of(leaves), field_entries(state.unit_moments)
            )
            new = optax.safe_increment(state.muon_count), as_field(units) if self.normuon else None
            count, units = select(step.counts, new, (state.muon_count, state.unit_moments))
            updates = as_updates(grads, directions | steps, params)
            return Result(updates, MuonState(count, *momenta, units))

        return following.optimizer(init, update)

    def _steps(
        self, directions: Leaves, grads: Leaves, matrices: dict[str, Pieces], units: Leaves
    ) -> tuple[Leaves, Leaves]:
        """Each matrix orthogonalized and scaled, and NorMuon's new moments."""
        steps = {}
        for path, parts in _orthogonalized(directions, matrices, self.iteration).items():
            pieces = matrices[path]
            if self.normuon:
                pairs = zip(parts, pieces.cut(units[path]))
                parts, moments = zip(
                    *(_equalize_units(*pair, pieces.matrix_axes) for pair in pairs)
                )
                units[path] = pieces.join(moments, units[path])
            scaled = [
                _scaled(x, grad, pieces.matrix_axes, self.scale)
                for x, grad in zip(parts, pieces.cut(grads[path]))
            ]
            steps[path] = pieces.join(scaled, directions[path])
        return steps, units


def _orthogonalized(
    leaves: Leaves, matrices: dict[str, Pieces], iteration: Iteration
) -> dict[str, Any]:
    """The orthogonalized pieces of each leaf that `matrices` names."""
    parts = {path: pieces.cut(leaves[path]) for path, pieces in matrices.items()}
    all_axes = [matrices[path].matrix_axes for path in parts for _ in parts[path]]
    done = iter(
        orthogonalize_all([x for each in parts.values() for x in each], all_axes, iteration)
    )
    return {path: [next(done) for _ in each] for path, each in parts.items()}


def orthogonalize(
    *,
    steps: int | None = None,
    coefficients: Coefficients = "keller",
    dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Orthogonalizes the last two axes of each leaf of rank 2 or more, by Newton-Schulz steps.

    Args:
        steps: The number of Newton-Schulz steps. None is 5, or the length of a table of
            coefficients with several rows.
        coefficients: The polynomial `a x + b x³ + c x⁵` that each step applies to the singular
            values: "keller", "polar_express", or a row `(a, b, c)` for each step. The last row is
            used for any further steps.
        dtype: The dtype of the inputs of Newton-Schulz's matmuls. None is float32 on a CPU, float16
            on a GPU and bfloat16 on a TPU. float64 and complex matrices keep their own.

    Returns:
        An optax gradient transformation with no state. Vectors and scalars pass through it.

    References:
        Jordan et al., Muon, 2024: <https://kellerjordan.github.io/posts/muon/>

        Amsel et al., The Polar Express, 2025: <https://arxiv.org/abs/2505.16932>

    Examples:
        >>> tx, grads = omp.orthogonalize(coefficients="polar_express", steps=8), 300 * jnp.eye(2)
        >>> print(tx.update(grads, tx.init(grads))[0].round(1).diagonal())
        [1. 1.]
    """
    iteration = Iteration.checked(steps, coefficients, dtype)

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        leaves = upcast_leaves(grads)
        for path, (whole,) in _orthogonalized(leaves, _last_two(leaves), iteration).items():
            leaves[path] = whole
        return as_updates(grads, leaves, params), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)


def scale_by_muon(
    momentum: Number = 0.95,
    nesterov: bool = True,
    *,
    scale: str = "spectral",
    normuon: bool = False,
    moments: MomentsSpec = "float32",
    steps: int | None = None,
    coefficients: Coefficients = "keller",
    dtype: jax.typing.DTypeLike | None = None,
    kernel_order: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon's direction (Jordan et al., 2024), for the matrices in each leaf's last two axes.

    With `buf = momentum * buf + g`, it is `orthogonalize(g + momentum * buf)` times the shape
    factor, or zero for a matrix whose gradient is zero. Vectors and scalars get the momentum alone.

    Args:
        momentum: The decay rate of the momentum.
        nesterov: Whether to orthogonalize Nesterov's look-ahead, and not the momentum itself.
        scale: The factor for a matrix's shape. "spectral" is `sqrt(max(1, out / in))`.
            "match_adamw" is `0.2 * sqrt(max(in, out))`, which suits AdamW's learning rates.
        normuon: Whether to even out the output units by a second moment with decay 0.95, as NorMuon
            does. Each matrix keeps its RMS.
        moments: How the momentum is stored: "float32", "bfloat16" or "int8", or the dtype of that
            name. "int8_columns" quantizes down the columns, which suits a TPU.
        steps: The number of Newton-Schulz steps. None is 5, or the length of a table of
            coefficients with several rows.
        coefficients: The polynomial `a x + b x³ + c x⁵` that each step applies to the singular
            values: "keller", "polar_express", or a row `(a, b, c)` for each step. The last row is
            used for any further steps.
        dtype: The dtype of the inputs of Newton-Schulz's matmuls. None is float32 on a CPU, float16
            on a GPU and bfloat16 on a TPU. float64 and complex matrices keep their own.
        kernel_order: "in_out" as Flax stores kernels, or "out_in" as Equinox and PyTorch do. None
            is "in_out", but refuses a matrix named `weight`, which may be either.

    Returns:
        An optax gradient transformation, whose state is a `MuonState`. Its updates are in float32,
        and are not yet scaled by a learning rate.

    References:
        Jordan et al., Muon, 2024: <https://kellerjordan.github.io/posts/muon/>

        Li et al., NorMuon, 2025: <https://arxiv.org/abs/2510.05491>

    Examples:
        >>> tx, grads = omp.scale_by_muon(coefficients="polar_express", steps=8), jnp.ones((1, 4))
        >>> print(tx.update(grads, tx.init(grads))[0].round(1))
        [[1. 1. 1. 1.]]
    """
    iteration = Iteration.checked(steps, coefficients, dtype)
    rule = MuonRule.checked(momentum, nesterov, scale, normuon, moments, iteration)
    out_first = orientation.checked(kernel_order)

    def pieces_of(leaves: Leaves) -> dict[str, Pieces]:
        matrices = {path: x.ndim for path, x in leaves.items() if x.ndim >= 2}
        orientation.refuse_unknown(matrices, out_first)
        return {path: Pieces(last_two(rank, bool(out_first))) for path, rank in matrices.items()}

    return rule.transformation(pieces_of)
