"""Exact, composable and fast 16-bit training for JAX, as optax transformations."""

from optax_mp import _released as _released
from optax_mp._autocast.transform import autocast, keep_float32
from optax_mp._blockwise.transform import blockwise
from optax_mp._clipping.limits import (
    ClipState,
    clip_adaptive,
    clip_by_global_norm,
    clip_by_leaf_norm,
    clip_by_value,
)
from optax_mp._clipping.spikes import SpikeState, clip_spikes
from optax_mp._core.warn import MixedPrecisionWarning
from optax_mp._formats.adam_store import AdamState
from optax_mp._formats.layout import Layout
from optax_mp._formats.layout_options import layout
from optax_mp._in_backward.transform import step_in_backward
from optax_mp._numerics.newton_schulz import newton_schulz
from optax_mp._optimizers.adam import adamw, scale_by_adam
from optax_mp._optimizers.average import EmaState, track_ema
from optax_mp._optimizers.compression import CompressedState, compress_state
from optax_mp._optimizers.lion import LionState, lion
from optax_mp._optimizers.muon.optimizer import muon
from optax_mp._optimizers.muon.routes import Routes, muon_routes
from optax_mp._optimizers.muon.transformations import MuonState, orthogonalize, scale_by_muon
from optax_mp._precision.accumulation import WeightedWindowState, WindowState
from optax_mp._precision.loss_scales import (
    DynamicScaleState,
    StaticScaleState,
    dynamic_loss_scale,
    static_loss_scale,
)
from optax_mp._precision.master_step import MasterState, fp32_master
from optax_mp._precision.wrapper import MixedPrecisionState, mixed_precision
from optax_mp._reports.faults import TrainingStalled, check, last_overflow
from optax_mp._reports.memory import MemoryReport, memory_report
from optax_mp._reports.precision import PrecisionReport, precision_report
from optax_mp._reports.ranges import RangeReport, range_report
from optax_mp._reports.rounding.report import rounding_report
from optax_mp._reports.rounding.result import RoundingReport
from optax_mp._saving.transform import save_matmuls
from optax_mp._state.carry_over import carry_over
from optax_mp._state.gradients import value_and_grad
from optax_mp._state.reading import inner_state
from optax_mp._state.scaling import scale_gradient, scale_loss, unscale
from optax_mp._state.shardings import state_shardings
from optax_mp._state.statistics import keep_if_skipped, stats
from optax_mp._state.weights import (
    cast,
    cast_and_init,
    ema_params,
    master_params,
    with_master_params,
)
from optax_mp._train_step.plans import StepPlan
from optax_mp._train_step.transform import train_step

__version__ = "0.6.0"

__all__ = [
    "AdamState",
    "ClipState",
    "CompressedState",
    "DynamicScaleState",
    "EmaState",
    "Layout",
    "LionState",
    "MasterState",
    "MemoryReport",
    "MixedPrecisionState",
    "MixedPrecisionWarning",
    "MuonState",
    "PrecisionReport",
    "RangeReport",
    "RoundingReport",
    "Routes",
    "SpikeState",
    "StaticScaleState",
    "StepPlan",
    "TrainingStalled",
    "WeightedWindowState",
    "WindowState",
    "adamw",
    "autocast",
    "blockwise",
    "carry_over",
    "cast",
    "cast_and_init",
    "check",
    "clip_adaptive",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "clip_by_value",
    "clip_spikes",
    "compress_state",
    "dynamic_loss_scale",
    "ema_params",
    "fp32_master",
    "inner_state",
    "keep_float32",
    "keep_if_skipped",
    "last_overflow",
    "layout",
    "lion",
    "master_params",
    "memory_report",
    "mixed_precision",
    "muon",
    "muon_routes",
    "newton_schulz",
    "orthogonalize",
    "precision_report",
    "range_report",
    "rounding_report",
    "save_matmuls",
    "scale_by_adam",
    "scale_by_muon",
    "scale_gradient",
    "scale_loss",
    "state_shardings",
    "static_loss_scale",
    "stats",
    "step_in_backward",
    "track_ema",
    "train_step",
    "unscale",
    "value_and_grad",
    "with_master_params",
]
