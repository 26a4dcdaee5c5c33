"""`blockwise`: large intermediate results, one block of rows at a time."""
