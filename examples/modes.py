"""The validation loss of each memory mode against float32, over several seeds."""

import jax.numpy as jnp
import numpy as np
import optax

import optax_mp as omp
from examples import data, model, options, training

MODES = (
    "float32",
    "full",
    "remainder",
    "stochastic",
    "full+int8",
    "remainder+int8",
    "stochastic+int8",
    "plain-bfloat16",
)


def setup(mode: str, rate: optax.Schedule) -> tuple[jnp.dtype, optax.GradientTransformation]:
    """The weights' dtype and the optimizer. The first and the last mode use optax alone."""
    if mode in ("float32", "plain-bfloat16"):
        tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))
        return jnp.dtype(mode.removeprefix("plain-")), tx
    master, _, moments = mode.partition("+")
    inner = optax.chain(omp.clip_by_global_norm(1.0), omp.adamw(rate, moments=moments or "float32"))
    return jnp.dtype(jnp.bfloat16), omp.mixed_precision(inner, master=master)


def main() -> None:
    parser = options.parser(__doc__, steps=400)
    parser.add_argument("--seeds", type=options.positive, default=3, help="default: %(default)s")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    args = parser.parse_args()
    corpus, size, results = data.Corpus.of_bytes(args.text), model.Size(), {}
    for mode in dict.fromkeys(["float32", *args.modes]):
        dtype, tx = setup(mode, training.schedule(3e-3, args.steps))
        trainer, losses = training.Trainer(tx, model.loss_function(size), corpus.validation()), []
        for seed in range(args.seeds):
            params = omp.cast(model.initial_params(size, seed), dtype)
            run = trainer.train(
                f"{mode}, seed {seed}", params, lambda i, s=seed: corpus.batch(i, s), args.steps
            )
            losses.append(run.final_loss)
        results[mode] = omp.memory_report(tx, params).bytes_per_parameter, np.array(losses)

    print(f"\n{'':18}{'B/param':>8}{'mean loss':>11}  vs float32, each seed")
    for mode, (memory, losses) in results.items():
        gaps = " ".join(f"{gap:+.2%}" for gap in losses / results["float32"][1] - 1)
        print(f"{mode:18}{memory:8.2f}{losses.mean():11.4f}  {gaps}")


if __name__ == "__main__":
    main()
