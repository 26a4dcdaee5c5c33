"""The models by name."""

from collections.abc import Callable

from benchmarks.zoo import architectures, frameworks, preferences
from benchmarks.zoo.parts import Model, Size

MODELS: dict[str, Callable[[Size], Model]] = {
    "Linen, layers on axis 1": frameworks.linen,
    "NNX, scanned": lambda size: frameworks.of_nnx(size, is_scanned=True),
    "NNX, listed": lambda size: frameworks.of_nnx(size._replace(layers=size.layers // 2), False),
    "Equinox": frameworks.equinox,
    "Gemma": architectures.gemma,
    "experts": architectures.experts,
    "CLIP": architectures.clip,
    "DPO": preferences.dpo,
    "GRPO": preferences.grpo,
}
