"""Models and losses in the ways that people write them, at any size, with random weights."""
