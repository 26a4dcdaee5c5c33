"""Evaluates SmolLM2 under autocast, and fine-tunes LoRA over its frozen bfloat16 weights."""

import argparse
import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.flax import save_file
from tqdm.auto import tqdm

import optax_mp as omp
from examples import data, hub, llama, options, training
from examples.llama import Weights

TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")


def initial_adapters(base: Weights, rank: int) -> Weights:
    """They start by changing nothing. Their scale, LoRA's alpha over its rank, is 1."""
    rng, adapters = np.random.default_rng(0), {}
    for name in sorted(key.removesuffix(".weight") for key in base):
        if name.endswith(TARGETS):
            outputs, inputs = base[f"{name}.weight"].shape
            adapters[f"{name}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (rank, inputs))
            adapters[f"{name}.lora_B.weight"] = np.zeros((outputs, rank))
    return {name: jnp.asarray(x, jnp.bfloat16) for name, x in adapters.items()}


def merged(base: Weights, adapters: Weights) -> Weights:
    """In float32, as much of a short fine-tune is less than a step of bfloat16."""
    weights = omp.cast(base, jnp.float32)
    for name in (key.removesuffix(".lora_A.weight") for key in adapters if "lora_A" in key):
        down, up = (adapters[f"{name}.lora_{half}.weight"] for half in "AB")
        weights[f"{name}.weight"] += jnp.dot(up, down, precision="highest")
    return weights


def save(adapters: Weights, base: Weights, source: Path, args: argparse.Namespace) -> None:
    """The adapters as PEFT names them, and with `--merge` a whole model too."""
    args.output.mkdir(parents=True, exist_ok=True)
    named = {f"base_model.model.{name}": x for name, x in adapters.items()}
    save_file(named, args.output / "adapter_model.safetensors")
    config = dict(peft_type="LORA", task_type="CAUSAL_LM", base_model_name_or_path=args.model)
    config |= dict(r=args.rank, lora_alpha=args.rank, target_modules=TARGETS)
    (args.output / "adapter_config.json").write_text(json.dumps(config, indent=2))
    print(f"Adapters: {args.output / 'adapter_model.safetensors'}")
    if args.merge:
        folder = args.output / "merged"
        folder.mkdir(exist_ok=True)
        save_file(merged(base, adapters), folder / "model.safetensors")
        for file in ("config.json", "tokenizer.json"):
            shutil.copyfile(source / file, folder / file)
        print(f"Merged model: {folder}")


def fine_tune(folder: Path, tokens: np.ndarray, args: argparse.Namespace) -> dict[str, float]:
    """Returns the held-out losses."""
    config, base = llama.load(folder)
    base = omp.cast(base, jnp.bfloat16)
    corpus = data.Corpus(tokens, args.length, batch_size=1)
    held_out = data.Corpus(tokens, args.evaluation_length, batch_size=1).validation(2)
    plain = functools.partial(llama.loss, config)
    loss = omp.autocast(plain)
    losses: dict[str, float] = {}

    def evaluate(name: str, fn: Callable, *weights: Weights) -> None:
        batches = tqdm(held_out, desc=f"{name:28}", ncols=100)
        compiled = training.jit(fn)
        losses[name] = float(np.mean([compiled(*weights, batch) for batch in batches]))

    evaluate("float32", plain, omp.cast(base, jnp.float32), {})
    evaluate("bfloat16, under autocast", loss, base, {})

    rate = training.schedule(args.learning_rate, args.steps)
    tx = omp.mixed_precision(optax.chain(omp.clip_by_global_norm(1.0), omp.adamw(rate)))

    # The base is an argument, so that it is no constant of the program, and gets no gradient.
    @functools.partial(training.jit, donate_argnums=(0, 1))
    def step(adapters: Weights, state: optax.OptState, base: Weights, batch: jax.Array) -> tuple:
        value, grads = jax.value_and_grad(loss, argnums=1)(base, adapters, batch)
        updates, state = tx.update(grads, state, adapters)
        return optax.apply_updates(adapters, updates), state, value

    adapters = initial_adapters(base, args.rank)
    state = tx.init(adapters)
    for index in (bar := tqdm(range(args.steps), desc=f"{'LoRA':28}", ncols=100)):
        adapters, state, value = step(adapters, state, base, corpus.batch(index))
        bar.set_postfix_str(f"loss {value:.3f}", refresh=False)
    evaluate("bfloat16, fine-tuned", loss, base, adapters)
    save(omp.master_params(state, adapters), base, folder, args)
    return losses


def arguments() -> argparse.ArgumentParser:
    parser, default = options.parser(__doc__, steps=30), "default: %(default)s"
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--rank", type=options.positive, default=16, help=default)
    parser.add_argument("--learning-rate", type=float, default=1e-3, help=default)
    parser.add_argument("--length", type=options.positive, default=256, help=default)
    parser.add_argument("--evaluation-length", type=options.positive, default=1024, help=default)
    parser.add_argument("--output", type=Path, default=Path("out/lora"), help=default)
    parser.add_argument("--merge", action="store_true", help="also save a whole model")
    return parser


def main() -> None:
    args = arguments().parse_args()
    text, folder = data.read_text(args.text), hub.locate(args.model)
    losses = fine_tune(folder, hub.tokenize(folder, text), args)
    print(f"\nHeld-out loss, at {args.evaluation_length} tokens")
    for name, loss in losses.items():
        print(f"{name:28}{loss:.4f}")


if __name__ == "__main__":
    main()
