"""How much memory a step may take, and what to tell a user whose step needs more."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_mp._core.dtypes import is_inexact
from optax_mp._train_step import memory
from optax_mp._train_step.arguments import Signature, bytes_on_a_device, elements_on_a_device
from optax_mp._train_step.memory import Pool, size

# The bytes that 16-bit weights and their state take for a parameter, from the most exact mode on.
_MODES = {
    "mixed_precision(adamw(rate), master='remainder')": 12,
    "mixed_precision(adamw(rate, moments='bfloat16'), master='remainder')": 8,
    "mixed_precision(adamw(rate, moments='bfloat16'), master='stochastic')": 6,
    "mixed_precision(adamw(rate, moments='int8'), master='stochastic')": 4.1,
    "mixed_precision(adamw(rate, moments='factored'), master='stochastic')": 3.01,
    "mixed_precision(optax.adafactor(rate, multiply_by_parameter_scale=False), "
    "master='stochastic')": 2.01,
}
_LEAST_TEMPORARIES = 0.15  # bytes a parameter, with every remedy and a short batch
_SHARES = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
_RESERVE = 0.1  # of a pool
_NOTICEABLE = 0.02  # of a pool, for what the step can't use of it


def agreed(count: float, choose: Callable) -> float:
    """One number of bytes for all hosts."""
    if jax.process_count() == 1:
        return count
    halves = np.array([count], np.float64).view(np.uint32)  # JAX has no 64 bits by default
    return choose(multihost_utils.process_allgather(halves).reshape(-1).view(np.float64).tolist())


def _usable(pool: Pool, signature: Signature, arrays: Sequence[Any]) -> float:
    """The greatest peak that fits: the arguments that are there, and one block for all the rest."""
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays[: signature.carried]):
        # What is in use may be the weights themselves. The first call will tell.
        return pool.limit - max(pool.in_use - signature.resident_bytes, 0)
    arguments = sum(map(bytes_on_a_device, signature.types))
    there = arguments - memory.bytes_to_transfer(arrays, signature.types)
    return min(there + pool.block, pool.limit)


class Budget(NamedTuple):
    """The memory that a step may take on each device.

    Attributes:
        pool: The pool that sets `bytes`, if it is not `max_memory` that does.
        reserve: What is left free for the user's other work, unless the step can't do without it.
    """

    bytes: float
    pinned_bytes: float = math.inf
    pool: Pool | None = None
    is_jaxs_share: bool = False
    reserve: float = 0

    @property
    def bytes_for_speed(self) -> float:
        return self.bytes - self.reserve

    @classmethod
    def of(cls, max_memory: float | None, signature: Signature, arrays: Sequence[Any]) -> "Budget":
        devices = memory.own_devices(signature)
        if max_memory is not None and not any(isinstance(x, jax.Array) for x in arrays):
            # A plan from shapes may be for another machine.
            return cls(max_memory, memory.free_pinned_bytes(devices))
        if pools := memory.pools(devices):
            memory.wait_for_running_work()
            pools = memory.pools(devices)
        elif max_memory is None and devices[0].platform != "cpu":
            raise ValueError(
                f"train_step can't tell how much memory is free on {devices[0].device_kind}, whose "
                "allocator keeps no statistics. Pass max_memory=, in bytes, or unset "
                "XLA_PYTHON_CLIENT_ALLOCATOR."
            )
        usable = {_usable(x, signature, arrays): x for x in pools}
        least = agreed(min(usable, default=math.inf), min)
        pinned = agreed(memory.free_pinned_bytes(devices), min)
        if not usable or (max_memory or math.inf) <= least:
            return cls(max_memory or math.inf, pinned)
        is_jaxs_share = devices[0].platform == "gpu" and os.environ.keys().isdisjoint(_SHARES)
        pool = usable[min(usable)]
        reserve = 0 if max_memory else agreed(_RESERVE * pool.limit, max)
        return cls(least, pinned, pool, is_jaxs_share, reserve)

    def _smaller_state(self, signature: Signature, peak: float | None) -> str:
        resident, params = signature.resident_bytes, signature.tree(signature.types)[0]
        weights = [x for x in jax.tree.leaves(params) if is_inexact(x)]
        count = sum(map(elements_on_a_device, weights))
        rest = max((peak or 0) - resident, _LEAST_TEMPORARIES * count)
        # Where most weights are float32, no mode applies to them before they are cast.
        is_uncast = sum(map(bytes_on_a_device, weights)) > 3 * count
        cast = (
            "Cast the weights to 16 bits, with optax_mp.cast_and_init(tx, weights, jnp.bfloat16)."
        )
        for mode, each in _MODES.items():
            if each * count < resident and each * count + rest <= self.bytes:
                fitting = (
                    f"The first mode that would fit is {mode}, at {each:.2g} bytes a parameter."
                )
                return f"{cast} {fitting}" if is_uncast else fitting
        return "No mode of the optimizer is small enough: take a smaller batch, or more devices."

    def _more_memory(self) -> str:
        remedy = ""
        if self.pool and self.bytes < (1 - _NOTICEABLE) * self.pool.limit:
            remedy += (
                f" The rest of its {size(self.pool.limit)} holds other arrays, or lies outside the "
                f"largest free block, of {size(self.pool.block)}. Delete what you don't need. To "
                "close the holes that this leaves, take the weights and the state to the host with "
                "jax.device_get, drop those on the device, and jax.device_put them back."
            )
        if self.is_jaxs_share:
            remedy += f" JAX takes only 75% of a GPU: set {_SHARES[0]}=0.95 before it starts."
        return remedy

    def refusal(self, signature: Signature, peak: float | None) -> ValueError:
        """The error for a step that doesn't fit.

        `peak` is the least of any strategy, or None if weights and state alone are too large.

        It is infinite if the compiler has refused all strategies.
        """
        resident = size(signature.resident_bytes)
        if peak == math.inf:
            return ValueError(
                "The compiler refuses every form of the step as too large for the device, with "
                f"weights and state of {resident}. Take a smaller batch, a smaller mode of the "
                "optimizer, or more devices."
            )
        cause = f"The weights and the state alone take {resident}"
        if peak is not None:
            cause = (
                f"The smallest form of the step takes {size(peak)}, of which weights and state "
                f"take {resident}"
            )
        remedy = self._smaller_state(signature, peak) + self._more_memory()
        return ValueError(f"{cause}, but each device has {size(self.bytes)} for it. {remedy}")
