"""How a transformation runs among others: inside a master wrapper, or in a chain behind a loss
scaler.

`protocol` is what the wrapper and our optimizers tell each other. `combinators` opens optax's
`chain`, `masked` and `partition`, so that the protocol and the checks of `routes` can pass through
them. Without a wrapper, `enclosing` and `following` let an optimizer skip when a scaler before it
overflows.
"""
