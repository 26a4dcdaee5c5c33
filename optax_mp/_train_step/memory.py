"""What is really free on a device, and in the host's pinned pool, against what a call allocates.

XLA takes a step's temporaries as one block, and deletes the donated arguments before it asks for
that block. So a call that runs out of memory has lost the weights, and must never be made.
"""

import gc
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_mp._train_step.arguments import Signature, bytes_on_a_device

PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_PINNED_GIBIBYTES = 64  # XLA's default


def size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e8 else f"{count / 1e6:,.2f} MB"


class Pool(NamedTuple):
    """The memory of one device, in bytes. `block` is the largest array that it could allocate."""

    limit: float
    in_use: float
    block: float

    @classmethod
    def of(cls, device: jax.Device) -> "Pool | None":
        """The device's pool, or None for a CPU and for an allocator that keeps no statistics."""
        stats = device.memory_stats() or {}
        if not (limit := stats.get("bytes_limit")):
            return None
        in_use = stats.get("bytes_in_use", 0)
        # It is zero until the first array exists, and for an allocator that has no blocks.
        largest = stats.get("largest_free_block_bytes") or limit - in_use
        # A pool that grows does so by pieces that never join.
        return cls(limit, in_use, max(largest, limit - stats.get("pool_bytes", limit)))

    @property
    def free(self) -> float:
        return self.limit - self.in_use


def own_devices(signature: Signature) -> list[jax.Device]:
    return [x for x in signature.devices if x.process_index == jax.process_index()]


def pools(devices: Iterable[jax.Device]) -> list[Pool]:
    return list(filter(None, map(Pool.of, devices)))


def free_pinned_bytes(devices: Sequence[jax.Device]) -> float:
    if devices[0].platform != "gpu":
        return math.inf
    pinned = (x for x in jax.live_arrays() if x.sharding.memory_kind == "pinned_host")
    taken = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in pinned)
    return float(os.environ.get(PINNED_LIMIT, _PINNED_GIBIBYTES)) * 2**30 - taken


def pinned_remedy(needed: float, free: float) -> str:
    limit = float(os.environ.get(PINNED_LIMIT, _PINNED_GIBIBYTES))
    return (
        f"It keeps {size(needed)} in the host's pinned memory, whose pool has {size(free)} free. "
        f"If the host has enough, set {PINNED_LIMIT}={math.ceil(limit + (needed - free) / 2**30)} "
        "before JAX starts."
    )


def bytes_to_transfer(arrays: Sequence[Any], types: Sequence[jax.ShapeDtypeStruct]) -> int:
    """The bytes of the arguments that are not yet on each of their devices."""

    def is_there(x: Any, typed: jax.ShapeDtypeStruct) -> bool:
        return isinstance(x, jax.Array) and (x.committed or typed.sharding.num_devices == 1)

    return sum(bytes_on_a_device(y) for x, y in zip(arrays, types) if not is_there(x, y))


class Needs(NamedTuple):
    """What one call allocates beside its arguments, in bytes for each device."""

    temporaries: int
    results: int  # those that take no argument's place
    pinned: int

    @classmethod
    def of(cls, compiled: jax.stages.Compiled) -> "Needs":
        used: Any = compiled.memory_analysis()
        on_the_host = used.host_output_size_in_bytes - used.host_alias_size_in_bytes
        return cls(
            used.temp_size_in_bytes,
            used.output_size_in_bytes - used.alias_size_in_bytes,
            used.host_temp_size_in_bytes + on_the_host,
        )


def _transferred(x: Any, typed: jax.ShapeDtypeStruct) -> Any:
    if not isinstance(x, np.ndarray):
        return x
    # Unlike `device_put`, this waits for no other host, which may have room enough not to call it.
    return jax.make_array_from_callback(x.shape, typed.sharding, x.__getitem__, typed.dtype)


class Guard:
    """Lets a call go ahead only if it can run."""

    def __init__(self, needs: Needs, signature: Signature) -> None:
        self._needs, self._types = needs, signature.types
        self._devices = own_devices(signature)

    def _shortage(self, arrays: Sequence[Any]) -> str | None:
        temporaries, results, pinned = self._needs
        if pinned and pinned > (free := free_pinned_bytes(self._devices)):
            return pinned_remedy(pinned, free)
        others = results + bytes_to_transfer(arrays, self._types)
        for pool in pools(self._devices):
            if temporaries > pool.block or temporaries + others > pool.free:
                return (
                    f"It needs one block of {size(temporaries)} and {size(others)} beside it, but "
                    f"a device has {size(pool.free)} free, and {size(pool.block)} in one block. "
                    "Delete the arrays that were made since the step was planned, or call "
                    "train_step again, which plans for what is free now."
                )
        return None

    def cleared(self, arrays: list[Any], transferred: int) -> tuple[list[Any], str | None]:
        """The arguments to call with, and why the call would fail, if it would.

        `transferred` is their `bytes_to_transfer`.
        """
        new = self._needs.temporaries + self._needs.results + transferred
        if any(new > min(pool.block, pool.free) for pool in pools(self._devices)):
            # The batch may find room elsewhere, or may take it from the block. Let it show.
            arrays = list(map(_transferred, arrays, self._types))
        elif not self._needs.pinned:
            return arrays, None
        if self._shortage(arrays) is None:
            return arrays, None
        wait_for_running_work()
        return arrays, self._shortage(arrays)


def wait_for_running_work() -> None:
    """Waits and collects garbage, as running work's buffers and arrays in a cycle still count as in
    use.
    """
    gc.collect()
    jax.block_until_ready(jax.live_arrays())
