"""Each pretrained model with its own loss, on one batch of real data."""

import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import transformers
from sklearn.datasets import load_sample_images

from benchmarks.pytorch import torchax
from examples import data

# From Debian's pocketsphinx-testdata: a LibriVox reading of Sense and Sensibility.
SPEECH = Path(
    "/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0880.wav"
)


class Task(NamedTuple):
    model: torch.nn.Module
    batch: dict[str, torch.Tensor]
    loss: Callable[
        [Any, torch.Tensor], torch.Tensor
    ]  # of the model's outputs and the batch's target

    def weights(self) -> dict[str, np.ndarray]:
        return {name: x.detach().numpy() for name, x in self.model.named_parameters()}

    def arguments(self) -> tuple[dict[str, np.ndarray], ...]:
        """For `jax_loss`."""
        buffers = {name: x.numpy() for name, x in self.model.named_buffers()}
        return self.weights(), buffers, {name: x.numpy() for name, x in self.batch.items()}

    def jax_loss(self, weights: Any, buffers: Any, batch: Any) -> jax.Array:
        def loss(weights: Any, buffers: Any, batch: Any) -> torch.Tensor:
            inputs = {name: x for name, x in batch.items() if name != "target"}
            outputs = torch.func.functional_call(self.model, weights | buffers, (), inputs)
            return self.loss(outputs, batch["target"])

        arrays = jax.tree.map(jax.numpy.asarray, (weights, buffers, batch))
        return torchax.interop.call_torch(loss, *arrays)

    def torch_gradient(self, autocast: bool) -> dict[str, np.ndarray]:
        self.model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            outputs = self.model(**{name: x for name, x in self.batch.items() if name != "target"})
        self.loss(outputs, self.batch["target"]).backward()
        return {
            name: np.zeros(x.shape, np.float32) if x.grad is None else x.grad.numpy().copy()
            for name, x in self.model.named_parameters()
        }


def _loaded(kind: Any, name: str) -> torch.nn.Module:
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def _photographs() -> torch.Tensor:
    """Four crops of scikit-learn's two sample photographs, normalized as for ImageNet."""
    images = load_sample_images().images
    crops = [images[i % 2][50 * i : 50 * i + 224, 100 * i : 100 * i + 224] for i in range(4)]
    pixels = (np.stack(crops) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(pixels.transpose(0, 3, 1, 2).copy(), dtype=torch.float32)


def _cross_entropy(outputs: Any, labels: torch.Tensor) -> torch.Tensor:
    logits = outputs.logits.float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def _classifier(name: str) -> Task:
    model = _loaded(transformers.AutoModelForImageClassification, name)
    pagoda, daisy = 698, 985  # ImageNet's "palace" is the nearest class
    batch = {"pixel_values": _photographs(), "target": torch.tensor([pagoda, daisy] * 2)}
    return Task(model, batch, _cross_entropy)


def dinov2() -> Task:
    """It comes with no head. The loss is the contrastive one between crops of one photograph."""

    def contrastive(outputs: Any, labels: torch.Tensor) -> torch.Tensor:
        features = torch.nn.functional.normalize(outputs.pooler_output.float(), dim=-1)
        return torch.nn.functional.cross_entropy(features[:2] @ features[2:].T / 0.2, labels)

    model = _loaded(transformers.AutoModel, "facebook/dinov2-small")
    # torchax has no bicubic resizing, so the table of positions is resized once, here.
    table = model.embeddings.interpolate_pos_encoding(torch.zeros(1, 257, 384), 224, 224)
    model.embeddings.position_embeddings = torch.nn.Parameter(table.detach().contiguous())
    return Task(model, {"pixel_values": _photographs(), "target": torch.arange(2)}, contrastive)


def language_model(name: str, length: int = 256) -> Task:
    tokens = torch.tensor(
        [transformers.AutoTokenizer.from_pretrained(name)(data.read_text()[:40000]).input_ids]
    )
    model = _loaded(transformers.AutoModelForCausalLM, name)
    model.config.use_cache = False
    # Traced, transformers can't look at the values of a mask of its own, so it gets one.
    mask = torch.full((1, 1, length, length), torch.finfo(torch.float32).min).triu(1)
    batch = {
        "input_ids": tokens[:, :length],
        "attention_mask": mask,
        "target": tokens[:, 1 : length + 1],
    }
    return Task(model, batch, _cross_entropy)


def wav2vec2(is_padded: bool = False) -> Task:
    """torchax has no CTC loss, so this is one path's: the model's own letters, a frame late."""
    if not SPEECH.exists():
        raise SystemExit(f"{SPEECH} is missing. Install Debian's pocketsphinx-testdata.")
    with wave.open(str(SPEECH)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32)
    samples = torch.tensor((samples - samples.mean()) / samples.std())[None]
    model = _loaded(transformers.AutoModelForCTC, "facebook/wav2vec2-base-960h")
    batch = {"input_values": samples}
    if is_padded:  # with the first two thirds of the recording as a second row
        length = samples.shape[1]
        mask = torch.arange(length) < torch.tensor([[length], [2 * length // 3]])
        batch = {"input_values": samples * mask, "attention_mask": mask.int()}
    with torch.no_grad():
        letters = model(**batch).logits.argmax(-1).roll(1, -1)
    return Task(model, batch | {"target": letters}, _cross_entropy)


TASKS: dict[str, Callable[[], Task]] = {
    "wav2vec2": wav2vec2,
    "wav2vec2-padded": lambda: wav2vec2(is_padded=True),
    "dinov2": dinov2,
    "gpt2": lambda: language_model("openai-community/gpt2"),
    "vit": lambda: _classifier("google/vit-base-patch16-224"),
    "resnet": lambda: _classifier("microsoft/resnet-50"),
}
