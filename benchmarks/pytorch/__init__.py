"""Hugging Face's PyTorch models as JAX functions, through torchax. `make models` runs them."""

from unittest import mock

import torch

_overload = torch._ops.OpOverloadPacket.__getattr__


def _overload_or_stand_in(packet: object, name: str) -> object:
    """torchax 0.0.13 lists overloads for named tensors, which torch 2.13 no longer has."""
    try:
        return _overload(packet, name)
    except AttributeError:
        if "name" not in name.lower() or name.startswith("_"):
            raise
        return object()


with mock.patch.object(torch._ops.OpOverloadPacket, "__getattr__", _overload_or_stand_in):
    import torchax
    import torchax.interop

    torchax.default_env()  # which imports the rest of its lists
