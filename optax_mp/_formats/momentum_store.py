"""One momentum for each leaf, as Muon and Lion keep it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from optax_mp._core import checks
from optax_mp._core.dtypes import upcast
from optax_mp._core.fields import as_field, as_tree_field, field_entries
from optax_mp._core.platforms import following
from optax_mp._core.sharding import copied_to, placed_like
from optax_mp._core.state_arrays import Role, StateArray
from optax_mp._core.trees import Leaves, PyTree, by_path, path_id, replace
from optax_mp._core.updates import select, trainable
from optax_mp._formats.moment_format import Key, Momentum, MomentumFormat
from optax_mp._formats.moments import of_momentum
from optax_mp._numerics.noise import salt

# `(hyperparameters, momentum, grad) -> (new momentum, direction)`
Rule = Callable[[Any, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class Momenta(NamedTuple):
    """Two fields of a state: a tree like the parameters and, if the format has any, its scales."""

    values: PyTree
    scales: Any

    @classmethod
    def zeros(cls, params: PyTree, storage: MomentumFormat) -> "Momenta":
        stored = {
            path: storage.for_dtype(x.dtype).zeros(x) for path, x in trainable(params).items()
        }
        values = as_tree_field(params, {path: m.values for path, m in stored.items()})
        scales = {path: m.scale for path, m in stored.items() if m.scale is not None}
        return cls(values, as_field(scales) if storage.has_scales else None)

    def holdings(self) -> list[StateArray]:
        return [
            StateArray(Role.MOMENT, path, tuple(m), True, of_momentum(m).sharding)
            for path, m in self._read().items()
        ]

    def _read(self) -> dict[str, Momentum]:
        scales = by_path(field_entries(self.scales))
        return {path: Momentum(x, scales.get(path)) for path, x in by_path(self.values).items()}

    def _write(self, stored: dict[str, Momentum]) -> "Momenta":
        values = replace(self.values, {path: m.values for path, m in stored.items()})
        scales = {path: m.scale for path, m in stored.items() if m.scale is not None}
        return Momenta(values, replace(self.scales, scales))

    def decoded(self) -> Leaves:
        return {path: of_momentum(m).decode(m) for path, m in self._read().items()}

    def with_decoded(self, given: Leaves) -> "Momenta":
        """These momenta, with those that `given` names stored in their place."""
        stored = self._read()
        for path in stored.keys() & given.keys():
            like = stored[path]
            momentum = copied_to(given[path], like.values, cast=False)
            stored[path] = _encoded(of_momentum(like), momentum, salt(path_id(path)), like)
        return self._write(stored)

    def step(
        self,
        who: str,
        storage: MomentumFormat,
        rule: Rule,
        numbers: Any,
        grads: Leaves,
        count: jax.Array,
        run: jax.Array | None,
    ) -> tuple[Leaves, "Momenta"]:
        """Each leaf's direction by `rule`, and the new momenta if `run`. `count` is the old one."""
        stored, directions = self._read(), {}
        values = {path: m.values for path, m in stored.items()}
        checks.same_leaves("the gradients", grads, f"{who}'s state", values, checks.OTHER_TREE)
        for path, grad in grads.items():
            leaf_format = _checked_format(storage, path, stored[path])
            key = salt(count + 1, path_id(path)) if leaf_format.needs_noise else None
            stored[path], directions[path] = _step_leaf(
                leaf_format, rule, numbers, stored[path], grad, key, run
            )
        return directions, self._write(stored)


@functools.partial(jax.jit, static_argnums=0)
def _encoded(storage: MomentumFormat, *arguments: Any) -> Momentum:
    return storage.encode(*arguments)


def _checked_format(storage: MomentumFormat, path: str, stored: Momentum) -> MomentumFormat:
    storage = storage.for_dtype(stored.values.dtype)
    if not storage.holds(stored):
        raise ValueError(
            f"The momentum of {path!r} is kept as {of_momentum(stored).name!r}, so the state was "
            f"made with other moments than {storage.name!r}, or cast since. {checks.OTHER_TREE}"
        )
    return storage


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step_leaf(
    storage: MomentumFormat,
    rule: Rule,
    numbers: Any,
    stored: Momentum,
    grad: jax.Array,
    key: Key,
    run: jax.Array | None,
) -> tuple[Momentum, jax.Array]:
    grad = placed_like(upcast(grad).astype(storage.compute_dtype), stored.values)
    new, direction = storage.advance(stored, grad, jax.tree_util.Partial(rule, numbers), key)
    if run is None:
        return new, direction
    new = select(run, new, stored)
    return new, following(direction, storage.decode(new))
