"""The same races in PyTorch, on transformers' models: as they come, and compiled."""

import contextlib
import functools
import gc
import importlib.util
import math
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from benchmarks.device import courses, runner, timing
from benchmarks.device.courses import Course
from benchmarks.device.runner import Row

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_CHECKPOINTED = 0, 1 / 8, 1 / 4, 1 / 2, 1  # shares of the layers, of which the least that fits


def _wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _llama(course: Course, compiled: bool, checkpointed: float) -> tuple[Any, Callable]:
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"
    names += "num_attention_heads", "num_key_value_heads", "tie_word_embeddings"
    config = transformers.LlamaConfig(
        **{x: getattr(course.model, x) for x in names}, use_cache=False
    )
    skips_blocks = course.documents and compiled and DEVICE == "cuda"
    model = transformers.AutoModelForCausalLM.from_config(
        config,
        # Without masters it is wholly in bfloat16, or it wouldn't fit.
        dtype=torch.float32 if course.has_masters else torch.bfloat16,
        attn_implementation="flex_attention" if skips_blocks else "sdpa",
    )
    layers = model.model.layers
    if course.in_float8:
        importlib.import_module("torchao.float8").convert_to_float8_training(layers)
    for index, layer in enumerate(layers):
        layer = checkpoint_wrapper(layer) if index < checkpointed * len(layers) else layer
        if compiled:
            layer.compile()
        layers[index] = layer
    tokens = torch.randint(config.vocab_size, (course.rows, course.length + 1))
    # transformers starts a document wherever the positions do.
    positions = torch.arange(course.length) % math.ceil(course.length / (course.documents or 1))

    def scored(x: torch.Tensor) -> torch.Tensor:
        logits = model.lm_head(x).float().flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())

    score, positions = (
        torch.compile(scored) if compiled else scored,
        positions.repeat(course.rows, 1),
    )
    return model, lambda: score(model.model(tokens[:, :-1], position_ids=positions)[0])


def _classifier(course: Course, compiled: bool, checkpointed: float) -> tuple[Any, Callable]:
    if course.model == "ViT":
        small = dict(hidden_size=64, num_hidden_layers=1, num_attention_heads=1)
        config = transformers.ViTConfig(
            image_size=course.length, **small if course.is_small else {}
        )
    else:
        small = dict(embedding_size=16, hidden_sizes=[64, 128], depths=[1, 1])
        config = transformers.ResNetConfig(**small if course.is_small else {})
    config.num_labels = 1000
    model = transformers.AutoModelForImageClassification.from_config(config)
    model.to(memory_format=torch.channels_last)
    images = torch.rand(course.rows, 3, course.length, course.length)
    images, labels = (
        images.to(memory_format=torch.channels_last),
        torch.randint(1000, [course.rows]),
    )

    def loss() -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(images).logits.float(), labels)

    return model, torch.compile(loss) if compiled else loss


def _timed(course: Course, compiled: bool, checkpointed: float) -> tuple[float, dict[str, Any]]:
    """The first loss too."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        build = _classifier if isinstance(course.model, str) else _llama
        model, loss = build(course, compiled, checkpointed)
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)

    def step() -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=course.has_masters):
            value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    first, result = step().item(), {"ms": timing.milliseconds(step, _wait, 2, 3)}
    return first, result | (
        {"GB": torch.cuda.max_memory_allocated() / 1e9} if DEVICE == "cuda" else {}
    )


def _row(course: Course, compiled: bool, firsts: list[float]) -> dict[str, Any]:
    """Its first loss must be that of the row before it, on the same course."""
    if course.in_float8 and not (DEVICE == "cuda" and importlib.util.find_spec("torchao")):
        return {"skipped": "it needs torchao, and a GPU"}
    torch.compiler.reset()
    for share in _CHECKPOINTED:
        with contextlib.suppress(torch.OutOfMemoryError):
            first, result = _timed(course, compiled, share)
            firsts.append(first)
            claim = f"the loss is {first:.4f}, with {share:.0%} of the layers checkpointed"
            return result | {"checked" if abs(first / firsts[0] - 1) < 0.01 else "failed": [claim]}
        _release()
    return {"failed": ["it runs out of memory"]}


def main() -> None:
    chosen, args = courses.arguments(__doc__)
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    torch.backends.cudnn.benchmark = True
    firsts: dict[str, list[float]] = {name: [] for name in chosen}
    forms = {"PyTorch, compiled": True, "PyTorch, as it comes": False}
    rows = [
        Row(name, form, functools.partial(_row, course, compiled, firsts[name]))
        for form, compiled in forms.items()
        for name, course in chosen.items()
    ]
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    runner.finish(runner.run(rows, 60 * args.budget, args.output, _release, device))


if __name__ == "__main__":
    main()
