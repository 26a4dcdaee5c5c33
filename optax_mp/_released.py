"""The names that released pickles use, each as an alias of where its classes are now."""

import importlib
import sys

from optax_mp._formats import quantization

_MOVED = {
    # 0.1
    "_accumulate": "_precision.accumulation",
    "_adam_state": "_formats.adam_store",
    "_loss_scale": "_precision.loss_scales",
    "_master": "_precision.master_step",
    "_mixed_precision": "_precision.wrapper",
    "_muon_links": "_optimizers.muon.transformations",
    "_quantize": "_formats.quantization",
    "_spikes": "_clipping.spikes",
    # 0.2
    "_formats.codes": "_formats.quantization",
    "_optimizers.muon.links": "_optimizers.muon.transformations",
}

for released, current in _MOVED.items():
    sys.modules[f"optax_mp.{released}"] = importlib.import_module(f"optax_mp.{current}")

vars(quantization)["Grid"] = quantization.Scales
