"""Each model as its package builds it, as a float32 function of its weights and a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras_hub
import numpy as np
import pdequinox
from keras.utils import set_random_seed
from recurrentgemma import jax as recurrentgemma
from sklearn.datasets import load_sample_images

from examples import data, hub

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = jax.random.key(0)


class Model(NamedTuple):
    apply: Callable[[Any, Any], jax.Array]
    weights: Any
    batch: Any


def _tokens(length: int) -> np.ndarray:
    return hub.tokenize(hub.locate(SMOLLM2), data.read_text())[None, :length].astype(np.int32)


def _photographs(count: int) -> np.ndarray:
    """Crops of scikit-learn's two sample photographs, in [-1, 1]."""
    images = load_sample_images().images
    crops = [images[i % 2][25 * i : 25 * i + 224, 50 * i : 50 * i + 224] for i in range(count)]
    return np.stack(crops).astype(np.float32) / 127.5 - 1


def _of_keras(model: Any, batch: Any, pick: Callable = lambda outputs: outputs) -> Model:
    def apply(weights: dict[str, jax.Array], batch: Any) -> jax.Array:
        trainable = [weights[x.path] for x in model.trainable_variables]
        others = [x.value for x in model.non_trainable_variables]
        return pick(model.stateless_call(trainable, others, batch)[0])

    return Model(apply, {x.path: x.value for x in model.trainable_variables}, batch)


def _of_equinox(model: eqx.Module, apply: Callable, batch: Any) -> Model:
    weights, static = eqx.partition(model, eqx.is_inexact_array)
    return Model(lambda weights, x: apply(eqx.combine(weights, static), x), weights, batch)


def _text(tokens: np.ndarray, prefix: str = "") -> dict[str, np.ndarray]:
    return {f"{prefix}token_ids": tokens, f"{prefix}padding_mask": np.ones_like(tokens)}


def llama() -> Model:
    model = keras_hub.models.Backbone.from_preset(f"hf://{SMOLLM2}", dtype="float32")
    return _of_keras(model, _text(_tokens(1024)))


def vit() -> Model:
    name = "hf://google/vit-base-patch16-224"
    return _of_keras(keras_hub.models.Backbone.from_preset(name, dtype="float32"), _photographs(2))


def mixtral() -> Model:
    set_random_seed(0)
    model = keras_hub.models.MixtralBackbone(
        vocabulary_size=49152,
        num_layers=4,
        num_query_heads=8,
        num_key_value_heads=2,
        hidden_dim=512,
        intermediate_dim=1024,
        num_experts=8,
    )
    return _of_keras(model, _text(_tokens(1024)))


def whisper() -> Model:
    set_random_seed(0)
    model = keras_hub.models.WhisperBackbone(
        vocabulary_size=51865, num_layers=4, num_heads=6, hidden_dim=384, intermediate_dim=1536
    )
    batch = {"encoder_features": jax.random.normal(KEY, (1, 3000, 80))}
    batch |= _text(_tokens(448), "decoder_")
    return _of_keras(model, batch, lambda outputs: outputs["decoder_sequence_output"])


def griffin() -> Model:
    kinds = recurrentgemma.TemporalBlockType
    config = recurrentgemma.GriffinConfig(
        vocab_size=49152,
        width=512,
        mlp_expanded_width=1536,
        num_heads=8,
        block_types=(kinds.RECURRENT, kinds.RECURRENT, kinds.ATTENTION) * 2,
        embeddings_scale_by_sqrt_dim=True,
        attention_window_size=512,
        logits_soft_cap=30.0,
    )
    model, tokens, positions = recurrentgemma.Griffin(config), _tokens(1024), np.arange(1024)[None]

    def apply(weights: Any, batch: tuple) -> jax.Array:
        logits, _ = model.apply(weights, *batch, return_cache=False)
        return jax.nn.log_softmax(logits)

    return Model(
        apply, jax.jit(model.init)(KEY, tokens[:, :8], positions[:, :8]), (tokens, positions)
    )


def resnet() -> Model:
    model = hk.transform_with_state(
        lambda images: hk.nets.ResNet50(1000, logits_config={"w_init": None})(images, True)
    )
    images = _photographs(8)
    weights, statistics = jax.jit(model.init)(KEY, images)
    return Model(lambda weights, x: model.apply(weights, statistics, None, x)[0], weights, images)


def neural_operator() -> Model:
    model = pdequinox.arch.ClassicFNO(2, 3, 3, hidden_channels=64, num_modes=16, key=KEY)
    return _of_equinox(
        model, lambda net, x: jax.vmap(net)(x), _photographs(4).transpose(0, 3, 1, 2)
    )


def neural_ode() -> Model:
    def solve(field: eqx.nn.MLP, start: jax.Array) -> jax.Array:
        term = diffrax.ODETerm(lambda t, y, _: jax.vmap(field)(y))
        steps = diffrax.PIDController(rtol=1e-3, atol=1e-4)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 5, 0.1, start, stepsize_controller=steps
        ).ys

    field = eqx.nn.MLP(64, 64, 256, 3, activation=jnp.tanh, key=KEY)
    return _of_equinox(field, solve, jax.random.normal(KEY, (256, 64)))


# By name: what it is, and how to build it.
MODELS = {
    "llama": ("KerasHub's Llama with SmolLM2's weights, 1024 tokens", llama),
    "vit": ("KerasHub's ViT-B/16, pretrained", vit),
    "mixtral": ("KerasHub's Mixtral, 8 experts, 1024 tokens", mixtral),
    "whisper": ("KerasHub's Whisper, 3000 frames", whisper),
    "griffin": ("RecurrentGemma's Griffin, 1024 tokens", griffin),
    "resnet": ("Haiku's ResNet-50, with batch statistics", resnet),
    "fno": ("PDEquinox's Fourier neural operator, 224 × 224", neural_operator),
    "ode": ("Diffrax's adaptive solver, on an MLP", neural_ode),
}
