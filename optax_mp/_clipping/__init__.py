"""Gradient clipping: to fixed limits, and against the norm's own history."""

# Pickles of release 0.1 look for this class here. See `_released`.
from optax_mp._clipping.limits import ClipState as ClipState
