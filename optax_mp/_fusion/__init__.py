"""Running a recognized attention without storing its scores: through a fused kernel, or in blocks
in XLA.

`plans` decides for each attention, by the conditions in `support`, and `rewrite` puts the result
into the program. `kernels` builds a kernel's arguments. `cudnn`, `documents` and `meshes` adapt
those to cuDNN, to packed documents and to several devices. `bands` is the fallback in XLA.
"""
