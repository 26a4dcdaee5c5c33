"""`examples.sharded`, with a smaller model."""

import functools

from examples import model, sharded

if __name__ == "__main__":
    model.Size = functools.partial(model.Size, width=16, heads=2, layers=1)
    sharded.main()
