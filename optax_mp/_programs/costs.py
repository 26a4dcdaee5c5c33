"""Sizes and times, estimated from shapes. Every choice between two forms of a program uses these.

The rates are an H100's. Only their ratios matter, and those are alike on other accelerators.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax

from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Node, Value

MEMORY_BYTES_A_SECOND = 3e12
LINK_BYTES_A_SECOND = 3e11  # between devices
OPERATIONS_A_SECOND = 1e15
LARGE_BYTES = 2**28  # on a device; a smaller array is not worth cutting


def mesh_of(value: Value) -> Any:
    mesh = value.aval.sharding.mesh
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


def devices_along(value: Value, axis: int) -> int:
    """Into how many parts its type cuts that axis, as it does on Explicit axes."""
    names = value.aval.sharding.spec[axis] or ()
    return math.prod(
        mesh_of(value).shape[x] for x in ([names] if isinstance(names, str) else names)
    )


def unseen_devices(value: Value) -> int:
    """The number of devices on the mesh's Auto axes, over which only the compiler knows how the
    value is sharded.
    """
    mesh = mesh_of(value)
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def devices_of(value: Value) -> int:
    """How many devices share it. On Auto axes, a large array is taken to lie on all of them."""
    if not value.shape or not isinstance(value.size, int):
        return 1
    seen = math.prod(devices_along(value, axis) for axis in range(len(value.shape)))
    return seen * unseen_devices(value)


def bytes_on_a_device(value: Value) -> float:
    """The value's bytes on one device, or zero for a symbolic size, which can't be judged."""
    return value.bytes / devices_of(value) if isinstance(value.size, int) else 0


def resident(values: Iterable[Value]) -> float:
    """The bytes that they take of one device's own memory."""
    arrays = (x for x in values if x.dtype is not None)
    host = jax.memory.Space.Host
    return sum(bytes_on_a_device(x) for x in arrays if getattr(x.aval, "memory_space", 0) != host)


def seconds_to_multiply(matmul: Node) -> float:
    operations = jaxprs.dimensions(matmul.equation).operations
    return operations / devices_of(matmul.results[0]) / OPERATIONS_A_SECOND


def seconds_to_read(value: Value, gathered: bool = False) -> float:
    """The time for each device to read its part or, if the value must be `gathered`, to get all of
    it from the others.
    """
    if gathered and devices_of(value) > 1:
        return value.bytes / LINK_BYTES_A_SECOND
    return bytes_on_a_device(value) / MEMORY_BYTES_A_SECOND


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """On each device: the arguments, the results that take no argument's place, and the rest."""
    memory: Any = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
