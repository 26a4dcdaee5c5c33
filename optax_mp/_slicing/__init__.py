"""Running a piece of a program on one slice of an axis. It knows no optimizer and no model.

A `Cut` says along which axis an array is sliced. `rules` tells, for each primitive, which cuts of
its operands give a cut of its result: for some rows of `x @ w`, the same rows of `x` and all of
`w`. A `Piece` follows those rules back from the wanted slices, and runs what it has found on any
block of rows.
"""

from optax_mp._slicing import calls as calls  # which completes the table of rules
