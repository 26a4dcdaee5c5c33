"""Running a piece of a program on one slice of an axis. It knows no optimizer and no model."""

from optax_mp._slicing import calls as calls  # which completes the table of rules
