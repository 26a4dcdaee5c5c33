"""Muon against AdamW, each at its best learning rate from a grid of the same size."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optax_mp as omp
from examples import data, model, optimizers, options, training

RATES = 2e-3 * 2.0 ** np.arange(5)  # scale="match_adamw" lets both use the same grid


DECAY = 0.1
# The options of each Muon. The first is tuned against AdamW; the others run at its best rate.
VARIANTS: dict[str, dict[str, Any]] = {
    "Muon": {},
    "Muon, split": {"split": {"qkv": 3}},
    "Muon, decay": {"weight_decay": DECAY},
    "Muon, cautious decay": {"weight_decay": DECAY, "cautious": True},
    "Muon, split, cautious decay": {"split": {"qkv": 3}, "weight_decay": DECAY, "cautious": True},
}
_THIRDS = ("query", "key", "value")


def fused(params: Any) -> dict[str, Any]:
    """The weights, with each layer's query, key and value kernels as one, as GPT-2 stores them."""
    weights = nnx.to_pure_dict(params)
    for block in weights["blocks"].values():
        kernels = [block["attn"][name].pop("kernel") for name in _THIRDS]
        block["qkv"] = jnp.hstack([kernel.reshape(len(kernel), -1) for kernel in kernels])
    return weights


def fused_loss(size: model.Size) -> model.Loss:
    def loss(weights: dict[str, Any], batch: jax.Array) -> jax.Array:
        weights = jax.tree.map(lambda x: x, weights)  # a copy to take apart
        for block in weights["blocks"].values():
            for name, kernel in zip(_THIRDS, jnp.hsplit(block.pop("qkv"), 3)):
                block["attn"][name]["kernel"] = kernel.reshape(size.width, size.heads, -1)
        params = jax.eval_shape(lambda: model.initial_params(size))
        nnx.replace_by_pure_dict(params, weights)
        return model.loss_function(size)(params, batch)

    return loss


def optimizer(name: str, steps: int) -> optax.GradientTransformation:
    def build(peak: float) -> optax.GradientTransformation:
        rate = optimizers.schedule(peak, steps)
        if name == "AdamW":
            step = omp.adamw(rate, weight_decay=0.0)
        else:
            step = omp.muon(rate, scale="match_adamw", **VARIANTS[name])
        return optax.chain(omp.clip_by_global_norm(1.0), step)

    return optax.inject_hyperparams(build)(peak=0.0)  # so that the whole grid compiles once


def main() -> None:
    parser = options.parser(__doc__, steps=400, plot="muon.png")
    parser.add_argument("--seeds", type=options.positive, default=3, help="default: %(default)s")
    parser.add_argument("--variants", action="store_true", help="add splitting and weight decay")
    args = parser.parse_args()
    corpus, size = data.Corpus.of_bytes(args.text), model.Size()

    def train(trainer: training.Trainer, name: str, peak: float, seed: int) -> training.Run:
        params = fused(model.initial_params(size, seed))
        state = optax.tree.set(trainer.tx.init(params), peak=np.float32(peak))
        label, batch_at = f"{name} at {peak:g}, seed {seed}", lambda i: corpus.batch(i, seed)
        return trainer.train(label, (params, state), batch_at, args.steps, evaluations=20)

    best, lines, rates = {}, [], RATES
    for name in ("AdamW", *(VARIANTS if args.variants else ["Muon"])):
        tx = optimizer(name, args.steps)
        trainer = training.Trainer(tx, fused_loss(size), corpus.validation())
        runs = {peak: train(trainer, name, peak, 0) for peak in rates}
        peak = min(runs, key=lambda peak: np.nan_to_num(runs[peak].final_loss, nan=np.inf))
        best[name] = [runs[peak], *(train(trainer, name, peak, s) for s in range(1, args.seeds))]
        losses = ", ".join(f"{peak:g}: {run.final_loss:.4f}" for peak, run in runs.items())
        lines.append(f"{name} ({runs[peak].step_seconds * 1e3:.0f} ms a step) by rate: {losses}")
        rates = RATES if name == "AdamW" else [peak]

    print("", *lines, sep="\n")
    figure, axes = training.panels(1)
    for color, (name, seeds) in enumerate(best.items()):
        for seed, (run, adamw) in enumerate(zip(seeds, best["AdamW"])):
            reached = [step for step, loss in run.validation.items() if loss <= adamw.final_loss]
            when = f"by step {reached[0]} ({reached[0] / args.steps:.0%})" if reached else "never"
            print(
                f"seed {seed}: {name} ends at {run.final_loss:.4f}, and reaches AdamW's loss {when}"
            )
            if name in ("AdamW", "Muon"):  # the variants would hide behind Muon
                axes.plot(*zip(*run.validation.items()), f"C{color}", label=None if seed else name)
    axes.set(xlabel="step", ylabel="validation loss", title="One line a seed")
    axes.legend()
    training.save(figure, args.plot)


if __name__ == "__main__":
    main()
