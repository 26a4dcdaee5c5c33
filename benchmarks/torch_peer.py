"""The same steps in PyTorch, on the kind of device that JAX uses."""

from typing import Any

import jax
import numpy as np
import torch

DEVICE = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def tensors(tree: dict[str, Any]) -> list[torch.Tensor]:
    return [
        torch.tensor(np.asarray(x, np.float32)).to(DEVICE, getattr(torch, x.dtype.name))
        for x in jax.tree.leaves(tree)
    ]


def arrays(parameters: list[torch.Tensor]) -> list[np.ndarray]:
    return [x.detach().cpu().numpy().copy() for x in parameters]


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


class ScaledAdamW:
    """GradScaler, clipping and fused AdamW on float32 masters of 16-bit weights."""

    def __init__(self, params: dict[str, Any], rate: float, scale: float, interval: int) -> None:
        self.weights = tensors(params)
        self.masters = [w.to(torch.float32, copy=True).requires_grad_() for w in self.weights]
        for master in self.masters:
            master.grad = torch.zeros_like(master)
        self.optimizer = torch.optim.AdamW(self.masters, rate, weight_decay=1e-4, fused=True)
        self.scaler = torch.amp.GradScaler(DEVICE, init_scale=scale, growth_interval=interval)
        self.scaler.scale(torch.zeros((), device=DEVICE))  # makes its scale tensor

    def step(self, grads: list[torch.Tensor]) -> None:
        self.enqueue(grads)
        wait()

    @torch.no_grad()
    def enqueue(self, grads: list[torch.Tensor]) -> None:
        torch._foreach_copy_([master.grad for master in self.masters], grads)
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.masters, 1.0, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        torch._foreach_copy_(self.weights, self.masters)


class Muon:
    """`torch.optim.Muon`, whose matrix products are always in bfloat16."""

    def __init__(self, params: dict[str, Any], grads: dict[str, Any], rate: float) -> None:
        self.weights = [w.T.contiguous().requires_grad_() for w in tensors(params)]  # (out, in)
        for weight, grad in zip(self.weights, tensors(grads)):
            weight.grad = grad.T.contiguous()
        self.optimizer = torch.optim.Muon(self.weights, rate, weight_decay=0.0, nesterov=False)

    def step(self) -> None:
        self.optimizer.step()
        wait()
