"""How much memory a step may take, and what to tell a user whose step needs more."""

import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_mp._core.dtypes import is_inexact
from optax_mp._train_step.arguments import Signature, elements_on_a_device

# The bytes that weights and state take for a parameter, from the most exact mode on.
_MODES = {
    "mixed_precision(adamw(rate), master='remainder')": 12,
    "mixed_precision(adamw(rate), master='stochastic')": 10,
    "mixed_precision(adamw(rate, moments='bfloat16'), master='stochastic')": 6,
    "mixed_precision(adamw(rate, moments='int8'), master='stochastic')": 4.1,
    "mixed_precision(adamw(rate, moments='factored'), master='stochastic')": 3.01,
    "mixed_precision(optax.adafactor(rate, multiply_by_parameter_scale=False), "
    "master='stochastic')": 2.01,
}
_LEAST_TEMPORARIES = 0.15  # bytes a parameter, with every remedy and a short batch
_SHARES = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"


def size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e8 else f"{count / 1e6:,.2f} MB"


def agreed(count: float, choose: Callable) -> float:
    """One number of bytes for all hosts."""
    if jax.process_count() == 1:
        return count
    halves = np.array([count], np.float64).view(np.uint32)  # JAX has no 64 bits by default
    return choose(multihost_utils.process_allgather(halves).reshape(-1).view(np.float64).tolist())


class Budget(NamedTuple):
    bytes: float
    is_jaxs_share: bool = False

    @classmethod
    def of(cls, max_memory: float | None, signature: Signature) -> "Budget":
        if max_memory is not None:
            return cls(max_memory)
        own = [x for x in signature.devices if x.process_index == jax.process_index()]
        if own[0].platform == "cpu":
            return cls(np.inf)
        limit = agreed(min(x.memory_stats()["bytes_limit"] for x in own), min)
        return cls(limit, own[0].platform == "gpu" and os.environ.keys().isdisjoint(_SHARES))

    def refusal(self, signature: Signature, peak: float | None) -> ValueError:
        """`peak` is the smallest of any form, or None if weights and state alone are too large."""
        resident, params = signature.resident_bytes, signature.tree(signature.types)[0]
        count = sum(elements_on_a_device(x) for x in jax.tree.leaves(params) if is_inexact(x))
        rest = max((peak or 0) - resident, _LEAST_TEMPORARIES * count)
        cause = f"The weights and the state alone take {size(resident)}"
        if peak is not None:
            cause = (
                f"The smallest form of the step takes {size(peak)}, of which weights and state "
                f"take {size(resident)}"
            )
        fitting = (x for x in _MODES.items() if x[1] * count + rest <= self.bytes)
        remedy = "No mode of the optimizer is small enough: take a smaller batch, or more devices."
        if mode := next((x for x in fitting if x[1] * count < resident), None):
            remedy = (
                f"The first mode that would fit is {mode[0]}, at {mode[1]:.2g} bytes a parameter."
            )
        if self.is_jaxs_share:
            remedy += f" JAX takes only 75% of a GPU: set {_SHARES[0]}=0.95 before it starts."
        return ValueError(f"{cause}, but each device has {size(self.bytes)}. {remedy}")
