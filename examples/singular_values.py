"""Draws what each set of Newton-Schulz coefficients does to the singular values."""

import argparse
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import optax_mp as omp
from examples import training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("out/singular_values.png"))
    args = parser.parse_args()
    # Diagonal matrices of norm one, so that the first singular value goes in as it is.
    values = np.geomspace(1e-4, 1, 1500)
    matrices = jnp.asarray(np.stack([values, np.sqrt(1 - values**2)], -1)[..., None] * np.eye(2))
    figure, axes = training.panels(1)
    for name in ("keller", "polar_express"):
        axes.semilogx(values, omp.newton_schulz(matrices, coefficients=name)[:, 0, 0], label=name)
    axes.set(xlabel="singular value over the Frobenius norm", ylabel="after five steps")
    axes.legend()
    training.save(figure, args.plot)


if __name__ == "__main__":
    main()
