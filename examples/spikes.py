"""No clipping, a fixed limit and clip_spikes, on a run with corrupted batches."""

import jax.numpy as jnp
import numpy as np
import optax

import optax_mp as omp
from examples import data, model, optimizers, options, training


def main() -> None:
    args = options.parser(__doc__, steps=400, plot="spikes.png").parse_args()
    corpus, size = data.Corpus.of_bytes(args.text), model.Size()

    def batch_at(step: int) -> np.ndarray:
        """From step 60 on, one batch in 20 is two bytes over and over, as from a broken file."""
        batch = corpus.batch(step)
        if step < 60 or step % 20 != 10:
            return batch
        return np.resize(np.random.default_rng(step).integers(128, 256, 2, np.int32), batch.shape)

    clippers = {
        "no clipping": optax.identity(),
        "clip_by_global_norm(1.0)": omp.clip_by_global_norm(1.0),
        "clip_spikes()": omp.clip_spikes(),
    }
    weights, lines = model.initial_params(size), [""]
    figure, (losses, norms) = training.panels(2)
    for name, clipper in clippers.items():
        tx = omp.mixed_precision(
            optax.chain(clipper, omp.adamw(optimizers.schedule(3e-3, args.steps)))
        )
        trainer = training.Trainer(tx, model.loss_function(size), corpus.validation())
        start = omp.cast_and_init(tx, weights, jnp.bfloat16)
        run = trainer.train(name, start, batch_at, args.steps, evaluations=20)
        clipped = run.log.get("clipped_total", [0])[-1]
        lines.append(f"{name:26} validation loss {run.final_loss:.4f}, {clipped} steps clipped")
        losses.plot(*zip(*run.validation.items()), label=name)
    print(*lines, sep="\n")
    marked = run.log["clipped"].nonzero()[0]
    norms.semilogy(run.log["grad_norm"], "C2", linewidth=0.8)
    norms.plot(marked, run.log["grad_norm"][marked], "kx", label="clipped")
    losses.set(xlabel="step", title="Validation loss")
    norms.set(xlabel="step", title="Gradient norm in the clip_spikes run")
    losses.legend()
    norms.legend()
    training.save(figure, args.plot)


if __name__ == "__main__":
    main()
