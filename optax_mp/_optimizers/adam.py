"""Adam and AdamW."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_mp._chains import following
from optax_mp._chains.protocol import Result, Step
from optax_mp._core import checks
from optax_mp._core.checks import Number
from optax_mp._core.dtypes import is_traced, multiply
from optax_mp._core.platforms import by_gpu
from optax_mp._core.stacks import StackedSpec
from optax_mp._core.trees import PyTree
from optax_mp._core.updates import as_updates, trainable
from optax_mp._formats import adam_store
from optax_mp._formats.adam_store import AdamState
from optax_mp._formats.layout_options import LayoutOptions
from optax_mp._formats.moments import MomentsSpec
from optax_mp._numerics.norms import safe_sqrt
from optax_mp._optimizers.descent import descend, on_upcast_leaves


def _over(mean: jax.Array, root: jax.Array) -> jax.Array:
    """`mean / root`, for a positive root. A GPU's division spends six instructions on guards."""

    def divided(mean: jax.Array, root: jax.Array) -> jax.Array:
        return mean / root.astype(mean.dtype)

    def by_rsqrt(mean: jax.Array, root: jax.Array) -> jax.Array:
        factor = jax.lax.rsqrt(root)
        return multiply(multiply(mean, factor), factor)

    return by_gpu(mean, root, gpu=by_rsqrt, elsewhere=divided)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Adam:
    b1: Any
    b2: Any
    one_minus_b1: Any  # taken in double precision where b1 is a Python float, as optax does
    one_minus_b2: Any
    eps: Any
    eps_root: Any
    nesterov: bool = dataclasses.field(metadata={"static": True})
    eps_is_positive: bool = dataclasses.field(metadata={"static": True})  # and known to be

    def newest(self, grad: jax.Array) -> jax.Array:
        return multiply(grad, self.one_minus_b1)

    def mean(self, first: jax.Array, grad: jax.Array) -> jax.Array:
        return self.newest(grad) + multiply(first, self.b1)

    def mean_square(self, second: jax.Array, square: jax.Array) -> jax.Array:
        return multiply(square, self.one_minus_b2) + multiply(second, self.b2)

    def average(
        self, first: jax.Array, second: jax.Array, grad: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return self.mean(first, grad), self.mean_square(second, jnp.real(grad * jnp.conj(grad)))

    def corrections(self, ages: jax.Array) -> jax.Array:
        """The factors of the first moment, of the second and, with Nesterov, of the gradient."""
        b1, b2 = jnp.asarray(self.b1, float), jnp.asarray(self.b2, float)
        factors = [1 / (1 - b1**ages), 1 / (1 - b2**ages)]
        if self.nesterov:
            factors.append(multiply(factors[0], self.one_minus_b1))
            factors[0] = b1 / (1 - b1 ** (ages + 1))
        return jnp.stack(factors, axis=-1)

    def root(self, second: jax.Array, bias_corrections: jax.Array) -> jax.Array:
        square = multiply(second, bias_corrections[..., 1])
        if self.eps_root is not None:
            square += jnp.asarray(self.eps_root, square.dtype)
        return safe_sqrt(square)

    def _corrected_mean(
        self, first: jax.Array, grad: jax.Array, bias_corrections: jax.Array
    ) -> jax.Array:
        mean = multiply(first, bias_corrections[..., 0])
        return mean + multiply(grad, bias_corrections[..., 2]) if self.nesterov else mean

    def direction(
        self, first: jax.Array, root: jax.Array, grad: jax.Array, bias_corrections: jax.Array
    ) -> jax.Array:
        mean = self._corrected_mean(first, grad, bias_corrections)
        root += jnp.asarray(self.eps, root.dtype)
        root = root if self.eps_is_positive else jnp.where(root == 0, 1, root)
        return _over(mean, root)

    def relative_direction(
        self, first: jax.Array, grad: jax.Array, per_root: jax.Array, bias_corrections: jax.Array
    ) -> jax.Array:
        square = bias_corrections[..., 1].astype(first.dtype)
        if self.eps_root is not None:
            square += multiply(per_root, self.eps_root) * per_root
        root = jnp.sqrt(square) + multiply(per_root, self.eps)
        return _over(self._corrected_mean(first, grad, bias_corrections), root)


def scale_by_adam(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number | None = None,
    mu_dtype: jax.typing.DTypeLike | None = None,
    *,
    nesterov: bool = False,
    moments: MomentsSpec = "float32",
    pack_below: float | None = None,
    alignment: int | None = None,
    stacked: StackedSpec = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam's direction `m̂ / (sqrt(v̂) + eps)`, computed in float32 from gradients of any dtype.

    `m̂` and `v̂` are the bias-corrected moving averages of the gradient and of its square. For L2
    decay that is coupled to the gradient, put `optax.add_decayed_weights` in front.

    Args:
        b1: The decay rate of the first moment, the mean of the gradients.
        b2: The decay rate of the second moment, the mean of their squares.
        eps: Added to the root of the second moment.
        eps_root: Added to the second moment, under the root. None is 0.
        mu_dtype: bfloat16 or float16 stores the first moment alone in 16 bits, rounded
            stochastically. None leaves it to `moments`.
        nesterov: Whether to use Nesterov momentum, as NAdam does.
        moments: How the two moments are stored. "float32" takes 8 bytes a parameter, "bfloat16" 4
            and "int8" 2.1; the dtypes of those names work too. "int8_columns" quantizes down the
            columns, which suits a TPU. "factored" takes 1 byte, and is another optimizer than Adam:
            a large matrix keeps one row and one column of second moments, and an 8-bit first
            moment, and no element's step is above three times the learning rate.
        pack_below: The moments of leaves with fewer elements than this share two flat arrays. The
            others keep arrays of their own, which shard with their weights. None is 8192;
            `math.inf` packs all.
        alignment: Each packed leaf starts at a multiple of this many bytes. None is 64.
        stacked: For "factored": maps a regular expression to the axes that are layers or experts,
            as a number of leading ones or a tuple. Leading ones are found without it.

    Returns:
        An optax gradient transformation, whose state is an `AdamState`. Its updates are in float32,
        and are not yet scaled by a learning rate.

    References:
        Kingma and Ba, Adam, 2015: <https://arxiv.org/abs/1412.6980>

        Shazeer and Stern, Adafactor, 2018, for "factored": <https://arxiv.org/abs/1804.04235>

    Examples:
        >>> tx = omp.scale_by_adam()
        >>> grads = jnp.array([1e-4, -300], jnp.float16)
        >>> print(tx.update(grads, tx.init(grads))[0].round(3))
        [ 1. -1.]
    """
    b1 = checks.decay_rate("b1", b1)
    b2 = checks.decay_rate("b2", b2)
    eps = checks.epsilon("eps", eps)
    eps_root = None if eps_root is None else checks.epsilon("eps_root", eps_root)
    is_positive = not is_traced(eps) and bool(eps >= jnp.finfo(jnp.float32).tiny)
    rule = _Adam(b1, b2, 1 - b1, 1 - b2, eps, eps_root, bool(nesterov), is_positive)
    options = LayoutOptions.checked(moments, mu_dtype, pack_below, alignment, stacked)

    def init(params: PyTree) -> AdamState:
        return adam_store.fresh(params, options)

    def update(step: Step) -> Result:
        checks.state_type("scale_by_adam", step.state, AdamState)
        leaves = trainable(step.grads)
        weights = leaves if step.params is None else trainable(step.params)
        checks.gradients_fit(leaves, weights)
        checks.has_masters("scale_by_adam", step.params)
        directions, state = adam_store.step(
            rule, leaves, step.state, options.of(weights), step.counts, step.norms.rows, step.key
        )
        return Result(as_updates(step.grads, directions, step.params), state)

    return following.optimizer(init, update)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number | None = None,
    mu_dtype: jax.typing.DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    cautious: bool = False,
    moments: MomentsSpec = "float32",
    pack_below: float | None = None,
    alignment: int | None = None,
    stacked: StackedSpec = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW: Adam with decoupled weight decay, and optionally with compact moments.

    The update is `-learning_rate * (m̂ / (sqrt(v̂) + eps) + weight_decay * weights)`, where `m̂`
    and `v̂` are the bias-corrected moving averages of the gradient and of its square. The defaults
    give the numbers of `optax.adamw`.

    Args:
        learning_rate: The step size: a number, or an optax schedule.
        b1: The decay rate of the first moment, the mean of the gradients.
        b2: The decay rate of the second moment, the mean of their squares.
        eps: Added to the root of the second moment.
        eps_root: Added to the second moment, under the root. None is 0.
        mu_dtype: bfloat16 or float16 stores the first moment alone in 16 bits, rounded
            stochastically. None leaves it to `moments`.
        weight_decay: The strength of the decay, which is multiplied by the learning rate: a number
            or a schedule.
        mask: A tree of booleans like the parameters, or a function that returns one. Only the
            leaves marked True decay.
        nesterov: Whether to use Nesterov momentum, as NAdam does.
        cautious: Decays only the elements that the step moves towards zero anyway.
        moments: How the two moments are stored. "float32" takes 8 bytes a parameter, "bfloat16" 4
            and "int8" 2.1; the dtypes of those names work too. "int8_columns" quantizes down the
            columns, which suits a TPU. "factored" takes 1 byte, and is another optimizer than Adam:
            a large matrix keeps one row and one column of second moments, and an 8-bit first
            moment, and no element's step is above three times the learning rate.
        pack_below: The moments of leaves with fewer elements than this share two flat arrays. The
            others keep arrays of their own, which shard with their weights. None is 8192;
            `math.inf` packs all.
        alignment: Each packed leaf starts at a multiple of this many bytes. None is 64.
        stacked: For "factored": maps a regular expression to the axes that are layers or experts,
            as a number of leading ones or a tuple. Leading ones are found without it.

    Returns:
        An optax gradient transformation with float32 updates. Put it inside `mixed_precision` to
        train 16-bit weights.

    References:
        Loshchilov and Hutter, Decoupled Weight Decay Regularization, 2019:
        <https://arxiv.org/abs/1711.05101>

        Shazeer and Stern, Adafactor, 2018, for "factored": <https://arxiv.org/abs/1804.04235>

    Examples:
        >>> tx, weights = omp.adamw(0.1, weight_decay=0.5), jnp.array([2.0])
        >>> print(tx.update(jnp.array([7.0]), tx.init(weights), weights)[0].round(3))
        [-0.2]
    """
    storage: dict[str, Any] = dict(
        moments=moments, pack_below=pack_below, alignment=alignment, stacked=stacked
    )
    adam = scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, **storage)
    return on_upcast_leaves("adamw", descend(adam, learning_rate, weight_decay, mask, cautious))
