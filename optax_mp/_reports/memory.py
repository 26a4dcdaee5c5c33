"""What an optimizer costs in bytes, from shapes alone."""

import dataclasses

import jax
import optax

from optax_mp._core import checks, search
from optax_mp._core.tables import Report, Table
from optax_mp._core.trees import PyTree, field_entries, trainable
from optax_mp._formats.adam_store import AdamState
from optax_mp._precision.master_step import MasterState

_MOMENT_FIELDS = ("mu", "nu", "trace", "momenta", "momentum_scales", "unit_moments")


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport(Report):
    """Bytes over all devices. Gradients, activations and temporaries are not counted."""

    parameters: int
    weights: int
    masters: int
    moments: int
    rest: int

    @property
    def total(self) -> int:
        return self.weights + self.masters + self.moments + self.rest

    @property
    def bytes_per_parameter(self) -> float:
        return self.total / self.parameters if self.parameters else 0.0

    def _table(self) -> Table:
        sizes = {name: getattr(self, name) for name in ("weights", "masters", "moments", "rest")}
        rows = [(k, f"{n:,}", f"{n / max(self.parameters, 1):.2f}") for k, n in sizes.items()]
        summary = f"{self.total:,} bytes, {self.bytes_per_parameter:.2f} a parameter"
        title = f"Memory for {self.parameters:,} parameters"
        return Table(title, ("part", "bytes", "a parameter"), rows, summary)


def _bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))


def _moments(link: tuple) -> PyTree:
    if not isinstance(link, AdamState):
        return [getattr(link, field, None) for field in _MOMENT_FIELDS]
    packed = [x._replace(joined_at=None) for x in field_entries(link.by_layout).values()]
    return link.first_moments, link.second_moments, packed


def memory_report(tx: optax.GradientTransformation, params: PyTree) -> MemoryReport:
    """The bytes of weights, masters, moments and the rest. Nothing is allocated.

    Args:
        tx: Any optimizer. The moments of optax's Adam, Lion and momentum count as moments too.
        params: Arrays, or the result of `jax.eval_shape`.

    Example:
        >>> weights = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
        >>> tx = omp.mixed_precision(omp.adamw(1e-3, moments="int8"), master="stochastic")
        >>> round(omp.memory_report(tx, weights).bytes_per_parameter, 1)
        4.1
    """
    state = jax.eval_shape(checks.transformation("tx", tx).init, params)
    masters = _bytes([link.masters for link in search.find(state, MasterState)])
    moments = _bytes([_moments(link) for _, link in search.walk(state)])
    count = sum(x.size for x in trainable(params).values())
    return MemoryReport(count, _bytes(params), masters, moments, _bytes(state) - masters - moments)
