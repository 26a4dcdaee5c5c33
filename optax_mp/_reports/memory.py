"""What an optimizer costs in bytes, from shapes alone."""

import dataclasses

import jax
import optax

from optax_mp._core import checks, wiring
from optax_mp._core.state_arrays import Role, classify_arrays, undeclared_classes
from optax_mp._core.tables import Report, Table
from optax_mp._core.trees import PyTree
from optax_mp._core.updates import trainable


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport(Report):
    """Bytes over all devices. Gradients, activations and temporaries are not counted.

    Attributes:
        parameters: The number of floating elements among the weights.
        weights: The stored weights.
        masters: Float32 masters, or their remainders.
        moments: The optimizer's moments, with their scales.
        rest: Accumulators, averages and counts.
        undeclared: The classes of other libraries' states, whose arrays count as moments.
    """

    parameters: int
    weights: int
    masters: int
    moments: int
    rest: int
    undeclared: tuple[str, ...]

    @property
    def total(self) -> int:
        """The bytes of all four parts."""
        return self.weights + self.masters + self.moments + self.rest

    @property
    def bytes_per_parameter(self) -> float:
        """`total` over `parameters`."""
        return self.total / self.parameters if self.parameters else 0.0

    def _table(self) -> Table:
        sizes = {name: getattr(self, name) for name in ("weights", "masters", "moments", "rest")}
        rows = [(k, f"{n:,}", f"{n / max(self.parameters, 1):.2f}") for k, n in sizes.items()]
        summary = f"{self.total:,} bytes, {self.bytes_per_parameter:.2f} a parameter"
        if self.undeclared:
            summary += f"\nThe arrays of {', '.join(self.undeclared)} are counted as moments."
        title = f"Memory for {self.parameters:,} parameters"
        return Table(title, ("part", "bytes", "a parameter"), rows, summary)


def _bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))


def memory_report(tx: optax.GradientTransformation, params: PyTree) -> MemoryReport:
    """The bytes of weights, masters, moments and the rest. Nothing is allocated.

    Args:
        tx: Any optimizer. In the state of another library's, the arrays count as moments, and
            the scalars and `MultiSteps`' accumulator as the rest.
        params: Arrays, or the result of `jax.eval_shape`.

    Returns:
        A `MemoryReport`, which prints as a table. Gradients and activations are not counted.

    Examples:
        >>> weights = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
        >>> tx = omp.mixed_precision(omp.adamw(1e-3, moments="int8"), master="stochastic")
        >>> round(omp.memory_report(tx, weights).bytes_per_parameter, 1)
        4.1
    """
    state = jax.eval_shape(checks.transformation("tx", tx).init, params)
    wiring.check(state)
    held = classify_arrays(state, trainable(params))

    def bytes_of(role: Role) -> int:
        listed = [x for x in jax.tree.leaves(state) if id(x) in held]
        return _bytes([x for x in listed if held[id(x)].role is role])

    masters, moments = bytes_of(Role.MASTER), bytes_of(Role.MOMENT)
    count = sum(x.size for x in trainable(params).values())
    rest, undeclared = (
        _bytes(state) - masters - moments,
        undeclared_classes(state, trainable(params)),
    )
    return MemoryReport(count, _bytes(params), masters, moments, rest, tuple(undeclared))
