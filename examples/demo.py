"""Trains one transformer in float32, bfloat16 and float16, and in bfloat16 with plain optax."""

import jax.numpy as jnp
import optax

import optax_mp as omp
from examples import data, model, optimizers, options, training


def main() -> None:
    parser = options.parser(__doc__, steps=600, plot="demo.png")
    parser.add_argument("--learning-rate", type=float, default=3e-3, help="default: %(default)s")
    args = parser.parse_args()
    corpus, size = data.Corpus.of_bytes(args.text), model.Size()
    rate = optimizers.schedule(args.learning_rate, args.steps)

    plain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))
    inner = optax.chain(omp.clip_by_global_norm(1.0), omp.adamw(rate))
    # The scale grows far more often than by default, so that a short run meets overflows.
    scaler = omp.dynamic_loss_scale(growth_interval=50)
    setups = {
        "float32, optax": (jnp.float32, plain),
        "bfloat16, optax_mp": (jnp.bfloat16, omp.mixed_precision(inner)),
        "float16, optax_mp": (jnp.float16, omp.mixed_precision(inner, loss_scale=scaler)),
        "bfloat16, optax": (jnp.bfloat16, plain),
    }
    weights, runs = model.initial_params(size), {}
    for name, (dtype, tx) in setups.items():
        trainer = training.Trainer(tx, model.loss_function(size), corpus.validation())
        start = training.start_by_hand if tx is plain else omp.cast_and_init
        runs[name] = trainer.train(
            name, start(tx, weights, dtype), corpus.batch, args.steps, evaluations=10
        )

    print(f"\n{'':20} validation loss  vs float32  skipped  B/param  ms/step")
    baseline = runs["float32, optax"]
    for name, run in runs.items():
        gap = run.final_loss / baseline.final_loss - 1
        skipped = run.log.get("skipped_total", [0])[-1]
        memory = omp.memory_report(setups[name][1], run.params).bytes_per_parameter
        cost = f"{memory:9.1f}{run.step_seconds * 1e3:9.1f}"
        print(f"{name:20}{run.final_loss:16.4f}{gap:+12.2%}{skipped:9}{cost}")

    figure, (gaps, scales) = training.panels(2)
    curves = {name: run.validation for name, run in runs.items() if run is not baseline}
    training.plot_gaps(gaps, curves, baseline.validation)
    log = runs["float16, optax_mp"].log
    scales.semilogy(log["loss_scale"], base=2, color="C1", label="loss scale")
    skips = log["skipped"].nonzero()[0]
    scales.plot(skips, log["loss_scale"][skips], "kx", label="skipped step")
    gaps.set(title="The gap to float32")
    scales.set(xlabel="step", title="Loss scale of the float16 run")
    gaps.legend()
    scales.legend()
    training.save(figure, args.plot)


if __name__ == "__main__":
    main()
