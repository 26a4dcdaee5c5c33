"""Running a piece of a program on one slice of an axis. It knows no optimizer and no model."""
