"""Models from their authors' own packages, under autocast. `make models` runs it."""

import os

os.environ["KERAS_BACKEND"] = "jax"  # before Keras is imported
