"""Exact, composable and fast 16-bit training for JAX, as optax transformations."""

from optax_mp._accumulate import WindowState
from optax_mp._adam import adamw, scale_by_adam
from optax_mp._adam_state import AdamState
from optax_mp._clipping import (
    ClipState,
    clip_adaptive,
    clip_by_global_norm,
    clip_by_leaf_norm,
    clip_by_value,
)
from optax_mp._layout import Layout, layout
from optax_mp._loss_scale import (
    DynamicScaleState,
    StaticScaleState,
    dynamic_loss_scale,
    static_loss_scale,
)
from optax_mp._master import MasterState, fp32_master
from optax_mp._memory_report import MemoryReport, memory_report
from optax_mp._mixed_precision import MixedPrecisionState, mixed_precision
from optax_mp._scale_loss import scale_gradient, scale_loss
from optax_mp._spikes import SpikeState, clip_spikes
from optax_mp._stats import stats
from optax_mp._weights import cast, master_params, with_master_params

__all__ = [
    "AdamState",
    "ClipState",
    "DynamicScaleState",
    "Layout",
    "MasterState",
    "MemoryReport",
    "MixedPrecisionState",
    "SpikeState",
    "StaticScaleState",
    "WindowState",
    "adamw",
    "cast",
    "clip_adaptive",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "clip_by_value",
    "clip_spikes",
    "dynamic_loss_scale",
    "fp32_master",
    "layout",
    "master_params",
    "memory_report",
    "mixed_precision",
    "scale_by_adam",
    "scale_gradient",
    "scale_loss",
    "static_loss_scale",
    "stats",
    "with_master_params",
]
