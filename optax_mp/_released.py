"""The modules that released pickles name, each as an alias of the one that has its classes now."""

import importlib
import sys

_MOVED = {
    "_accumulate": "_precision.accumulation",
    "_adam_state": "_formats.adam_store",
    "_loss_scale": "_precision.loss_scales",
    "_master": "_precision.master_step",
    "_mixed_precision": "_precision.wrapper",
    "_muon_links": "_optimizers.muon.links",
    "_quantize": "_formats.codes",
    "_spikes": "_clipping.spikes",
}

for released, current in _MOVED.items():
    sys.modules[f"optax_mp.{released}"] = importlib.import_module(f"optax_mp.{current}")
