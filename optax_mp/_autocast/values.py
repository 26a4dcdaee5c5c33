"""The values of a program while it runs again.

A value may be *stored* in 16 bits where the program was traced with float32: a 16-bit argument, a
matmul's result, or a view of one. Whatever computes with it reads it *as traced*, in float32.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_mp._programs import jaxprs
from optax_mp._programs.jaxprs import Atom, Program


def dtype_if_16_bits(value: Any, atom: Atom) -> Any:
    """The value's dtype if it has 16 bits in place of float32, or else None."""
    if jaxprs.dtype_of(atom) != jnp.float32:
        return None
    dtype = jax.typeof(value).dtype
    return dtype if dtype.itemsize == 2 else None


def cast(value: Any, dtype: Any) -> Any:
    """On the value's own mesh: where `auto_axes` begins or ends, its reader has other axes."""
    mesh = jax.typeof(value).sharding.mesh
    if mesh.empty or mesh.manual_axes != jax.sharding.get_abstract_mesh().manual_axes:
        return lax.convert_element_type(value, dtype)
    with jax.sharding.use_abstract_mesh(mesh):
        return lax.convert_element_type(value, dtype)


def as_traced(value: Any, atom: Atom) -> Any:
    if dtype_if_16_bits(value, atom) is None:
        return value
    return cast(value, jnp.float32)


class Values:
    def __init__(self, program: Program, inputs: Sequence[Any], outer: "Values | None") -> None:
        """`outer` has the values that a custom derivative in `program` may have closed over."""
        jaxpr = jaxprs.bare(program)
        self._outer = outer
        self._stored = {var: self._current(x) for var, x in jaxprs.constants(program).items()}
        self._stored.update(zip(jaxpr.invars, inputs))
        self._in_float32: dict[Atom, Any] = {}
        read = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
        self._readers = collections.Counter(map(id, read))

    def _current(self, constant: Any) -> Any:
        """The value as it is now.

        A derivative's rule is traced after its function, whose tracers then stand for that trace's
        values.
        """
        variable, values = jaxprs.variable_of(constant), self._outer
        while variable is not None and values is not None:
            if variable in values._stored:
                return as_traced(values._stored[variable], variable)
            values = values._outer
        return constant

    def write(self, atoms: Sequence[Atom], values: Sequence[Any]) -> None:
        self._stored.update(zip(atoms, values))

    def stored(self, atom: Atom) -> Any:
        return atom.val if jaxprs.is_literal(atom) else self._stored[atom]

    def as_traced(self, atom: Atom) -> Any:
        """The value in its traced dtype.

        It is cast only once, so that its readers' gradients are summed in float32.
        """
        if jaxprs.is_literal(atom):
            return atom.val
        if atom not in self._in_float32:
            self._in_float32[atom] = as_traced(self._stored[atom], atom)
        return self._in_float32[atom]

    def compact(self, atom: Atom) -> Any:
        """The value in its stored dtype, for one of its readers.

        One that has several readers goes through float32, where their gradients are then summed.
        The compiler removes the two casts from the forward pass.
        """
        value = self.stored(atom)
        dtype = dtype_if_16_bits(value, atom)
        if dtype is None or self._readers[id(atom)] == 1:
            return value
        return cast(self.as_traced(atom), dtype)
